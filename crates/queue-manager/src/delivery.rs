//! Running one job: handing the message to `local-deliver` or `remote-send`, and taking the report.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_control::layout;
use nextmail_ipc::delivery::{CHUNK_BYTES, Chunks, LocalJob, RemoteJob, hand_over};
use nextmail_ipc::mailbox::{Permit, WorkerId};
use nextmail_ipc::{Link, Pool};
use nextmail_mail::{Envelope, Outcome, Recipient, Route, Verdict};
use nextmail_queue::{Channel, Entry, Event, Reader};
use nextmail_system::clock;

use crate::Manager;
use crate::message::{Message, retry_time};

/// An older permit is not used, so that a change to an account shows in mail that was waiting.
const PERMIT_LIFE: Duration = Duration::from_secs(1);

/// The delivery programs keep their own time limits. These catch a program that is itself stuck.
const LOCAL_GRACE: Duration = Duration::from_secs(60);
const REMOTE_SILENCE: Duration = Duration::from_secs(6 * 3600);

/// One local recipient, or remote ones at one domain.
pub struct Job {
    pub message: Arc<Message>,
    pub channel: Channel,
    pub lane: BString,
    pub is_fresh: bool,
    pub recipients: Vec<(usize, Route)>,
    pub permit: Option<(Permit, Instant)>,
}

#[derive(Default)]
pub struct Links {
    local: Pool<Link, WorkerId>,
    remote: Pool,
    retry_round: AtomicU64,
}

impl Links {
    pub fn end_back_off(&self) {
        self.retry_round.store(clock::since_epoch().as_micros() as u64, Relaxed);
    }
}

struct QueuedContent<'a>(Reader, &'a mut Vec<u8>);

impl Chunks for QueuedContent<'_> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn chunk(&mut self, offset: u64) -> io::Result<&[u8]> {
        self.1.resize(self.1.len().max(self.size().min(CHUNK_BYTES as u64) as usize), 0);
        let amount = self
            .0
            .read_at(self.1, offset)
            .map_err(|error| io::Error::other(format!("queue file: {error}")))?;
        Ok(&self.1[..amount])
    }
}

impl Manager {
    /// Returns whether every recipient was deferred.
    pub(crate) fn run_job(&self, mut job: Job, buffer: &mut Vec<u8>) -> bool {
        let (entry, is_wanted) = {
            let state = job.message.loaded();
            (state.entry.clone(), !state.progress.held && !state.progress.deleted)
        };
        let outcomes = if is_wanted { self.attempt_job(&mut job, &entry, buffer) } else { Vec::new() };
        let was_deferred = outcomes.iter().all(|outcome| outcome.verdict == Verdict::Deferral);

        let mut state = job.message.loaded();
        for ((index, _), mut outcome) in job.recipients.into_iter().zip(outcomes) {
            if outcome.verdict == Verdict::Success && !entry.envelope.recipients[index].wants_success_notice()
            {
                outcome = Outcome::new(Verdict::Success, "");
            }
            if state.progress.recipients()[index].last.as_ref() != Some(&outcome) {
                state.note(Event::Attempted(index, outcome));
            }
        }
        state.jobs[job.channel as usize] -= 1;
        if is_wanted && state.due(job.channel).is_some() {
            state.note(Event::Due(job.channel, retry_time(job.channel, entry.born, clock::now())));
        }
        self.review(&job.message, &mut state);
        was_deferred
    }

    fn attempt_job(&self, job: &mut Job, entry: &Entry, buffer: &mut Vec<u8>) -> Vec<Outcome> {
        let is_last_try = clock::now() > entry.born.saturating_add(self.settings.lifetime);
        let first_number = self.log.starting(entry.id, job.channel, &job.recipients);
        let reported = self.queue.content(entry).and_then(|reader| {
            let content = &mut QueuedContent(reader, buffer);
            match job.channel {
                Channel::Local => self.deliver_locally(job, entry, content).map(|outcome| vec![outcome]),
                Channel::Remote => self.send_remotely(job, entry, content),
            }
        });
        let mut outcomes = reported.unwrap_or_else(|error| {
            let cause =
                if Link::is_closed(&error) { "the delivery program died".into() } else { error.to_string() };
            vec![Outcome::deferral("4.3.0", format_args!("Cannot deliver: {cause}.")); job.recipients.len()]
        });
        outcomes.resize_with(job.recipients.len(), || Outcome::deferral("4.3.0", "No report came back."));
        for outcome in &mut outcomes {
            outcome.shorten();
            if is_last_try && outcome.verdict == Verdict::Deferral {
                outcome.verdict = Verdict::Failure;
                outcome
                    .text
                    .extend(b"The message has been in the queue too long, and will not be tried again.\n");
            }
        }
        self.log.finished(first_number, job.channel, &outcomes);
        outcomes
    }

    fn deliver_locally(
        &self,
        job: &mut Job,
        entry: &Entry,
        content: &mut impl Chunks,
    ) -> io::Result<Outcome> {
        let route = &job.recipients[0].1;
        let fresh = job.permit.take().filter(|(_, issued)| issued.elapsed() < PERMIT_LIFE);
        let permit = match fresh.map_or_else(|| self.directory.locate(route), |(permit, _)| Ok(Ok(permit)))? {
            Ok(permit) => permit,
            Err(outcome) => return Ok(outcome),
        };
        let (worker, time_limit) = (permit.worker, self.settings.local_time_limit);
        let mut unused = Some(permit);
        let connect = || self.directory.worker(worker)?.with_timeout(time_limit + LOCAL_GRACE);
        self.links.local.exchange(worker, connect, |link| {
            // A worker hangs up on a permit from before the directory restarted.
            let permit =
                match unused.take().map_or_else(|| self.directory.locate(route), |permit| Ok(Ok(permit)))? {
                    Ok(permit) => permit,
                    Err(outcome) => return Ok(outcome),
                };
            let sender = entry.envelope.sender.sender_for(route.address());
            hand_over(link, &LocalJob::Deliver { permit, sender, time_limit }, content)
        })
    }

    fn send_remotely(&self, job: &Job, entry: &Entry, content: &mut impl Chunks) -> io::Result<Vec<Outcome>> {
        let Envelope { sender, recipients, returned, envelope_id, smtputf8 } = &entry.envelope;
        let routed = |(index, route): &(usize, Route)| Recipient {
            address: route.address().clone(),
            ..recipients[*index].clone()
        };
        let envelope = Envelope {
            sender: sender.sender_for(job.recipients[0].1.address()),
            recipients: job.recipients.iter().map(routed).collect(),
            returned: *returned,
            envelope_id: envelope_id.clone(),
            smtputf8: *smtputf8,
        };
        let job = RemoteJob {
            envelope,
            eight_bit: entry.eight_bit,
            retry_round: self.links.retry_round.load(Relaxed),
        };
        let connect = || Link::connect(layout::REMOTE_SOCKET, REMOTE_SILENCE);
        self.links.remote.exchange((), connect, |link| hand_over(link, &job, content))
    }
}
