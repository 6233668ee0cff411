//! Every message in the queue, and when it next needs a look.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nextmail_mail::MessageId;
use nextmail_system::clock;
use parking_lot::{Condvar, Mutex};

use crate::message::Message;

/// The wall clock may jump, so no wait on it is longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Schedule {
    inner: Mutex<Inner>,
    sooner: Condvar,
}

#[derive(Default)]
struct Inner {
    messages: BTreeMap<MessageId, Tracked>,
    timeline: BTreeSet<(u64, MessageId)>,
    /// Whether the admin has made everything due, which holds for what a scan has yet to find.
    all_due: bool,
}

#[derive(Default)]
struct Tracked {
    due: Option<u64>,
    in_memory: Weak<Message>,
    /// Its retry times do not count for the next look.
    forced: bool,
    leaving: bool,
}

impl Inner {
    fn set_due(&mut self, id: MessageId, due: Option<u64>) {
        let Some(tracked) = self.messages.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut tracked.due, due) {
            self.timeline.remove(&(old, id));
        }
        self.timeline.extend(due.map(|due| (due, id)));
    }
}

impl Schedule {
    /// The one handle on a message, and whether it is to be tried ahead of its time.
    pub fn open(&self, id: MessageId) -> Option<(Arc<Message>, bool)> {
        let mut inner = self.inner.lock();
        let tracked = Some(inner.messages.entry(id).or_default()).filter(|tracked| !tracked.leaving)?;
        let message =
            tracked.in_memory.upgrade().unwrap_or_else(|| Arc::new(Message { id, state: Mutex::new(None) }));
        tracked.in_memory = Arc::downgrade(&message);
        Some((message, std::mem::take(&mut tracked.forced)))
    }

    pub fn in_memory(&self, id: MessageId) -> Option<Arc<Message>> {
        self.inner.lock().messages.get(&id)?.in_memory.upgrade()
    }

    pub fn knows(&self, id: MessageId) -> bool {
        self.inner.lock().messages.contains_key(&id)
    }

    /// Adds what a scan of the queue found, unless it is known already.
    pub fn discover(&self, found: impl IntoIterator<Item = (MessageId, u64)>) {
        let mut inner = self.inner.lock();
        let forced = inner.all_due;
        for (id, due) in found {
            if let Entry::Vacant(place) = inner.messages.entry(id) {
                place.insert(Tracked { forced, ..Tracked::default() });
                inner.set_due(id, Some(if forced { 0 } else { due }));
            }
        }
        self.sooner.notify_one();
    }

    pub fn set_due(&self, id: MessageId, due: Option<u64>) {
        let mut inner = self.inner.lock();
        let forced = inner.messages.get(&id).is_some_and(|tracked| tracked.forced && tracked.due.is_some());
        if !forced {
            inner.set_due(id, due);
        }
        if due.is_some() && inner.timeline.first().is_some_and(|&(_, first)| first == id) {
            self.sooner.notify_one();
        }
    }

    /// Has the message looked at now, even if no scan has found it yet.
    pub fn wake(&self, id: MessageId, is_forced: bool) {
        let mut inner = self.inner.lock();
        inner.messages.entry(id).or_default().forced |= is_forced;
        inner.set_due(id, Some(0));
        self.sooner.notify_one();
    }

    pub fn make_all_due(&self) {
        let mut inner = self.inner.lock();
        inner.all_due = true;
        let Inner { messages, timeline, .. } = &mut *inner;
        timeline.clear();
        for (&id, tracked) in messages.iter_mut().filter(|(_, tracked)| !tracked.leaving) {
            (tracked.forced, tracked.due) = (true, Some(0));
            timeline.insert((0, id));
        }
        self.sooner.notify_one();
    }

    /// It is no longer opened, though its file may be there until [`Self::forget`].
    pub fn mark_leaving(&self, id: MessageId) {
        let mut inner = self.inner.lock();
        inner.set_due(id, None);
        inner.messages.entry(id).or_default().leaving = true;
    }

    pub fn forget(&self, id: MessageId) {
        let mut inner = self.inner.lock();
        inner.set_due(id, None);
        inner.messages.remove(&id);
    }

    /// Waits until some messages are due, and takes up to `most` of them off the timeline.
    pub fn next_due(&self, most: usize) -> Vec<MessageId> {
        let mut inner = self.inner.lock();
        loop {
            let now = clock::since_epoch();
            let ripe = inner.timeline.iter().take_while(|(due, _)| *due <= now.as_secs());
            let ids: Vec<_> = ripe.take(most).map(|&(_, id)| id).collect();
            if !ids.is_empty() {
                ids.iter().for_each(|&id| inner.set_due(id, None));
                return ids;
            }
            let wait = inner.timeline.first().map(|(due, _)| Duration::from_secs(*due).saturating_sub(now));
            self.sooner.wait_for(&mut inner, wait.map_or(LONGEST_WAIT, |wait| wait.min(LONGEST_WAIT)));
        }
    }
}
