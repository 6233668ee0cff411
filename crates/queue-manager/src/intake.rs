//! Loading messages, routing their recipients and making jobs of those that are due.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use nextmail_ipc::delivery::MOST_RECIPIENTS;
use nextmail_ipc::directory::{Destination, Placement};
use nextmail_mail::MessageId;
use nextmail_queue::{Channel, Event};
use nextmail_system::{clock, log, process};

use crate::Manager;
use crate::delivery::Job;
use crate::message::{Message, State};

/// Messages that share one request to the directory.
const BATCH: usize = 64;

/// While this many retries wait for a slot, no more are loaded.
const MOST_WAITING_RETRIES: usize = 200_000;

const DIRECTORY_RETRY_SECONDS: u64 = 5;
const FULL_LANE_RETRY_SECONDS: u64 = 20;
const UNREADABLE_RETRY_SECONDS: u64 = 600;

/// Recipients that are about to be tried. It counts as a job in each of `channels` until then.
struct Claim {
    message: Arc<Message>,
    channels: Vec<Channel>,
    recipients: Vec<usize>,
}

impl Manager {
    /// Works at low priority, so that a backlog does not slow fresh mail.
    pub(crate) fn retry_when_due(&'static self) {
        process::lower_thread_priority();
        loop {
            while self.slots.iter().map(|slots| slots.waiting_retries()).sum::<usize>() > MOST_WAITING_RETRIES
            {
                thread::sleep(Duration::from_millis(100));
            }
            self.attempt(&self.schedule.next_due(BATCH));
        }
    }

    /// Finds the messages that arrived while we were not following the queue. It opens none.
    pub(crate) fn scan(&self) -> io::Result<()> {
        // Listed first: a progress file that has no message in the later list is an orphan.
        let mut tried: HashSet<MessageId> = self.queue.ids_with_progress()?.into_iter().collect();
        let mut ids = self.queue.ids()?;
        ids.sort_unstable();
        let (deferred, untried): (Vec<_>, Vec<_>) = ids.into_iter().partition(|id| tried.remove(id));
        untried.chunks(BATCH).for_each(|ids| self.schedule.discover(ids.iter().map(|&id| (id, 0))));
        for ids in deferred.chunks(BATCH) {
            let unknown = ids.iter().filter(|&&id| !self.schedule.knows(id));
            self.schedule.discover(unknown.map(|&id| (id, self.queue.due_hint(id))).collect::<Vec<_>>());
        }
        // A listing can miss a name while the directory changes, so look before removing.
        let orphans = tried.into_iter().filter(|&id| !self.schedule.knows(id));
        self.schedule.discover(orphans.map(|id| (id, 0)).collect::<Vec<_>>());
        Ok(())
    }

    /// Starts whatever is due for these messages. It does no harm to one that has nothing due.
    pub(crate) fn attempt(&'static self, ids: &[MessageId]) {
        for ids in ids.chunks(BATCH) {
            let mut destinations = Vec::new();
            let claims: Vec<_> = ids.iter().filter_map(|&id| self.claim(id, &mut destinations)).collect();
            match self.directory.place(destinations) {
                Ok(placements) => {
                    let mut placements = placements.into_iter();
                    claims.into_iter().for_each(|claim| self.start(claim, &mut placements));
                }
                Err(error) => {
                    log::warning(format_args!("cannot route mail; will try again: {error}"));
                    claims.into_iter().for_each(|claim| self.put_off(claim, DIRECTORY_RETRY_SECONDS));
                }
            }
        }
    }

    fn claim(&self, id: MessageId, destinations: &mut Vec<Destination>) -> Option<Claim> {
        let (message, forced) = self.schedule.open(id)?;
        let mut guard = message.state.lock();
        if guard.is_none() {
            *guard = Some(self.load(id)?.into());
        }
        let state = guard.as_deref_mut().filter(|state| !state.closing)?;
        let now = clock::now();
        // An order to retry does not wait for the recipients that are already under way.
        let is_due = Channel::ALL.map(|channel| match forced {
            true => state.progress.due(channel).is_some(),
            false => state.due(channel).is_some_and(|due| due <= now),
        });
        let mut recipients = Vec::new();
        for (index, status) in state.progress.recipients().iter().enumerate() {
            if status.is_pending()
                && is_due[status.channel() as usize]
                && !std::mem::replace(&mut state.is_taken[index], true)
            {
                let unrouted =
                    || Destination::Unrouted(state.entry.envelope.recipients[index].address.clone());
                destinations.push(status.route.clone().map_or_else(unrouted, Destination::Routed));
                recipients.push(index);
            }
        }
        if recipients.is_empty() {
            self.review(&message, state);
            return None;
        }
        let has_unrouted = recipients.iter().any(|&index| state.progress.recipients()[index].route.is_none());
        let channels: Vec<_> =
            Channel::ALL.into_iter().filter(|&channel| has_unrouted || is_due[channel as usize]).collect();
        channels.iter().for_each(|&channel| state.jobs[channel as usize] += 1);
        drop(guard);
        Some(Claim { message, channels, recipients })
    }

    fn load(&self, id: MessageId) -> Option<State> {
        match self.queue.load(id) {
            Ok(Some((entry, progress))) => return Some(State::new(entry, progress)),
            Ok(None) => {
                self.queue.forget(id);
                self.schedule.forget(id);
            }
            Err(_) if self.queue.is_deleted(id) => self.leave(id),
            Err(error) => {
                let path = self.queue.message_path(id);
                log::alert(format_args!("cannot read {}, and will leave it there: {error}", path.display()));
                self.schedule.set_due(id, Some(clock::now() + UNREADABLE_RETRY_SECONDS));
            }
        }
        None
    }

    fn start(&'static self, claim: Claim, placements: &mut impl Iterator<Item = Placement>) {
        let Claim { message, recipients, .. } = &claim;
        let mut state = message.loaded();
        let is_fresh = recipients.iter().any(|&index| state.progress.recipients()[index].route.is_none());
        if is_fresh {
            self.log.new_message(&state.entry);
        }
        // A sender that names each recipient needs a transaction for each.
        let is_one_by_one = state.entry.envelope.sender.is_verp() || self.has_remote_program;
        let most = if is_one_by_one { 1 } else { MOST_RECIPIENTS };
        let mut jobs: Vec<Job> = Vec::new();
        let mut filling = BTreeMap::new();
        for (&index, Placement { route, group, permit }) in recipients.iter().zip(placements) {
            if state.progress.recipients()[index].route.is_none() {
                state.note(Event::Routed(index, route.clone()));
            }
            let channel = state.progress.recipients()[index].channel();
            if channel == Channel::Remote {
                match filling.get(&group).map(|&place: &usize| &mut jobs[place].recipients) {
                    Some(together) if together.len() < most => {
                        together.push((index, route));
                        continue;
                    }
                    _ => filling.insert(group.clone(), jobs.len()),
                };
            }
            let permit = permit.map(|permit| (permit, Instant::now()));
            jobs.push(Job {
                message: message.clone(),
                entry: state.entry.clone(),
                channel,
                lane: if channel == Channel::Remote { group.clone() } else { route.address().key() },
                group,
                is_fresh,
                recipients: vec![(index, route)],
                permit,
            });
        }
        // A lane that is this far behind gets no more for now, and the message waits on disk.
        if jobs.iter().all(|job| self.slots[job.channel as usize].is_full(job)) {
            drop(state);
            return self.put_off(claim, FULL_LANE_RETRY_SECONDS);
        }
        jobs.iter().for_each(|job| state.jobs[job.channel as usize] += 1);
        claim.channels.iter().for_each(|&channel| state.jobs[channel as usize] -= 1);
        self.review(&claim.message, &mut state);
        drop(state);
        jobs.into_iter().for_each(|job| self.slots[job.channel as usize].push(self, job));
    }

    fn put_off(&self, claim: Claim, seconds: u64) {
        let mut state = claim.message.loaded();
        claim.recipients.into_iter().for_each(|index| state.is_taken[index] = false);
        for channel in claim.channels {
            state.jobs[channel as usize] -= 1;
            state.progress.apply(Event::Due(channel, clock::now() + seconds));
        }
        self.review(&claim.message, &mut state);
    }
}
