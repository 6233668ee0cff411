//! A message that is in memory.

use std::sync::Arc;

use nextmail_mail::MessageId;
use nextmail_queue::{Channel, Entry, Event, Progress};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

pub struct Message {
    pub id: MessageId,
    /// `None` until it has been loaded. Boxed, because the schedule keeps a weak reference to this.
    pub state: Mutex<Option<Box<State>>>,
}

pub struct State {
    pub entry: Arc<Entry>,
    pub progress: Progress,
    /// What `progress` has and its file lacks.
    pub unsaved: Vec<Event>,
    pub awaits_saving: bool,
    /// Jobs waiting or running, by channel. While there are any, the channel is not due.
    pub jobs: [usize; 2],
    /// By recipient, whether a job has it.
    pub is_taken: Vec<bool>,
    /// It is on its way out of the queue.
    pub closing: bool,
}

impl Message {
    pub fn loaded(&self) -> MappedMutexGuard<'_, State> {
        MutexGuard::map(self.state.lock(), |state| {
            &mut **state.as_mut().expect("only loaded messages are passed on")
        })
    }
}

impl State {
    pub fn new(entry: Entry, progress: Progress) -> Self {
        Self {
            is_taken: vec![false; entry.envelope.recipients.len()],
            entry: entry.into(),
            progress,
            unsaved: Vec::new(),
            awaits_saving: false,
            jobs: [0; 2],
            closing: false,
        }
    }

    pub fn note(&mut self, event: Event) {
        self.progress.apply(event.clone());
        self.unsaved.push(event);
    }

    pub fn is_idle(&self) -> bool {
        self.jobs == [0; 2]
    }

    pub fn due(&self, channel: Channel) -> Option<u64> {
        self.progress.due(channel).filter(|_| self.jobs[channel as usize] == 0)
    }

    pub fn next_due(&self) -> Option<u64> {
        Channel::ALL.into_iter().filter_map(|channel| self.due(channel)).min()
    }
}

/// qmail's schedule: local mail after 100, 400, 900 seconds and so on, remote after 400, 1600, 3600.
pub fn retry_time(channel: Channel, born: u64, now: u64) -> u64 {
    let step = if channel == Channel::Local { 10 } else { 20 };
    born + (now.saturating_sub(born).isqrt() + step).pow(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_follow_qmail() {
        let ages = |channel| {
            let times = std::iter::successors(Some(1000), |&now| Some(retry_time(channel, 1000, now)));
            times.skip(1).take(4).map(|time| time - 1000).collect::<Vec<_>>()
        };
        assert_eq!(ages(Channel::Local), [100, 400, 900, 1600]);
        assert_eq!(ages(Channel::Remote), [400, 1600, 3600, 6400]);
        assert_eq!(retry_time(Channel::Local, 1000, 0), 1100);
    }
}
