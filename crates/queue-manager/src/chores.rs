//! Messages that wait for a thread to do something with them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::message::Message;

/// How long a chore that is not urgent waits. Most messages have left by then, and need nothing.
const DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Chores {
    inner: Mutex<ChoreList>,
    changed: Condvar,
}

#[derive(Default)]
struct ChoreList {
    urgent: VecDeque<Arc<Message>>,
    delayed: VecDeque<(Instant, Arc<Message>)>,
    is_working: bool,
}

impl Chores {
    pub fn push(&self, message: &Arc<Message>, is_urgent: bool) {
        let mut list = self.inner.lock();
        match is_urgent {
            true => list.urgent.push_back(message.clone()),
            false => list.delayed.push_back((Instant::now() + DELAY, message.clone())),
        }
        if is_urgent || list.delayed.len() == 1 {
            self.changed.notify_all();
        }
    }

    /// Ends the batch before, and waits for the next.
    pub fn take(&self, most: usize) -> Vec<Arc<Message>> {
        let mut list = self.inner.lock();
        list.is_working = false;
        self.changed.notify_all();
        loop {
            let now = Instant::now();
            while let Some((_, message)) = list.delayed.pop_front_if(|(from, _)| *from <= now) {
                list.urgent.push_back(message);
            }
            if !list.urgent.is_empty() {
                list.is_working = true;
                let count = list.urgent.len().min(most);
                return list.urgent.drain(..count).collect();
            }
            match list.delayed.front() {
                // A little late, so that one waking serves many.
                Some(&(from, _)) => _ = self.changed.wait_until(&mut list, from + DELAY / 10),
                None => self.changed.wait(&mut list),
            }
        }
    }

    pub fn wait_until_idle(&self) {
        let mut list = self.inner.lock();
        let delayed = std::mem::take(&mut list.delayed);
        list.urgent.extend(delayed.into_iter().map(|(_, message)| message));
        self.changed.notify_all();
        self.changed.wait_while(&mut list, |list| list.is_working || !list.urgent.is_empty());
    }
}
