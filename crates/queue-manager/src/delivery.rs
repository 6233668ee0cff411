//! Running one job: handing the message to `local-deliver` or `remote-send`, and taking the report.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_control::layout;
use nextmail_ipc::delivery::{
    CHUNK_BYTES, Chunks, LocalJob, RemoteJob, RemoteRequest, hand_over, is_host_busy, send_job,
};
use nextmail_ipc::mailbox::{Permit, WorkerId};
use nextmail_ipc::{Link, Pool};
use nextmail_mail::{Envelope, Outcome, Recipient, Route, Verdict, tally};
use nextmail_queue::{Channel, Entry, Event, Reader};
use nextmail_system::clock;

use crate::Manager;
use crate::lanes::Done;
use crate::message::{Message, retry_time};

/// An older permit is not used, so that a change to an account shows in mail that was waiting.
const PERMIT_LIFE: Duration = Duration::from_secs(1);

/// The delivery programs keep their own time limits. These catch a program that is itself stuck.
const LOCAL_GRACE: Duration = Duration::from_secs(60);
const REMOTE_SILENCE: Duration = Duration::from_secs(6 * 3600);

/// The report of a delivery that wrote one file and did nothing else.
static ONLY_STORED: LazyLock<String> = LazyLock::new(|| tally(1, 0, 0));

/// No address or domain has a NUL byte.
const HOST_LANE: &[u8] = b"\0";

/// One local recipient, or remote ones at one domain.
pub struct Job {
    pub message: Arc<Message>,
    pub entry: Arc<Entry>,
    pub channel: Channel,
    pub lane: BString,
    pub group: BString,
    pub is_fresh: bool,
    pub recipients: Vec<(usize, Route)>,
    pub permit: Option<(Permit, Instant)>,
}

impl Job {
    fn waits_for_host(&self) -> bool {
        self.lane.starts_with(HOST_LANE)
    }

    /// For its own recipients, as they were routed.
    fn envelope(&self) -> Envelope {
        let Envelope { sender, recipients, returned, envelope_id, smtputf8 } = &self.entry.envelope;
        let routed = |(index, route): &(usize, Route)| Recipient {
            address: route.address().clone(),
            ..recipients[*index].clone()
        };
        Envelope {
            sender: sender.sender_for(self.recipients[0].1.address()),
            recipients: self.recipients.iter().map(routed).collect(),
            returned: *returned,
            envelope_id: envelope_id.clone(),
            smtputf8: *smtputf8,
        }
    }

    pub fn may_share_slot(&self) -> bool {
        self.channel == Channel::Local && self.entry.size <= CHUNK_BYTES as u64
    }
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
    /// Runs one job, or several local ones for the same address.
    pub(crate) fn run_jobs(&'static self, mut jobs: Vec<Job>, buffer: &mut Vec<u8>) -> Done {
        let is_stopped = |job: &mut Job| {
            let state = job.message.loaded();
            state.progress.held || state.progress.deleted
        };
        jobs.extract_if(.., is_stopped).for_each(|job| self.record(job, Vec::new()));
        let Some(channel) = jobs.first().map(|job| job.channel) else { return Done::Answered };
        let began = clock::now();
        let first_number = self.log.starting(channel, &jobs);
        let reported = match channel {
            Channel::Local => self.deliver_locally(&mut jobs, buffer),
            Channel::Remote => self.send_remotely(&jobs[0], buffer),
        };
        let cause = match &reported {
            Err(error) if Link::is_closed(error) => "the delivery program died".into(),
            Err(error) => error.to_string(),
            Ok(_) => "no report came back".into(),
        };
        let reported = reported.unwrap_or_default();
        if let Some(busy) = reported.first().filter(|_| {
            channel == Channel::Remote && !jobs[0].waits_for_host() && reported.iter().all(is_host_busy)
        }) {
            self.log.finished(first_number, channel, &reported);
            // All domains that wait for that host now share one lane, which its words name.
            let lane = BString::from([HOST_LANE, &busy.text].concat());
            self.slots[channel as usize].push(self, Job { group: lane.clone(), lane, ..jobs.remove(0) });
            return Done::Deferred;
        }
        let mut reported = reported.into_iter();
        let mut outcomes = Vec::new();
        for job in jobs.iter().flat_map(|job| std::iter::repeat_n(job, job.recipients.len())) {
            let mut outcome = reported
                .next()
                .unwrap_or_else(|| Outcome::deferral("4.3.0", format_args!("Cannot deliver: {cause}.")));
            outcome.shorten();
            if outcome.verdict == Verdict::Deferral
                && began > job.entry.born.saturating_add(self.settings.lifetime)
            {
                outcome.verdict = Verdict::Failure;
                outcome
                    .text
                    .extend(b"The message has been in the queue too long, and will not be tried again.\n");
            }
            outcomes.push(outcome);
        }
        self.log.finished(first_number, channel, &outcomes);

        let done = if outcomes.iter().all(|outcome| outcome.verdict == Verdict::Deferral) {
            Done::Deferred
        } else if channel == Channel::Local && outcomes.iter().all(|outcome| outcome.text == *ONLY_STORED) {
            Done::Stored
        } else {
            Done::Answered
        };
        for job in jobs {
            let own = outcomes.drain(..job.recipients.len()).collect();
            self.record(job, own);
        }
        done
    }

    /// Ends jobs that have not started. Their turn may be hours away.
    pub(crate) fn withdraw_jobs(&'static self, is_chosen: impl Fn(&Job) -> bool) {
        for job in self.slots.iter().flat_map(|slots| slots.withdraw(self, &is_chosen)) {
            self.record(job, Vec::new());
        }
    }

    /// Ends a job. It has no outcomes if it was not tried.
    fn record(&self, job: Job, outcomes: Vec<Outcome>) {
        let (mut state, was_tried) = (job.message.loaded(), !outcomes.is_empty());
        job.recipients.iter().for_each(|&(index, _)| state.is_taken[index] = false);
        for ((index, _), mut outcome) in job.recipients.into_iter().zip(outcomes) {
            if outcome.verdict == Verdict::Success
                && !job.entry.envelope.recipients[index].wants_success_notice()
            {
                outcome = Outcome::new(Verdict::Success, "");
            }
            if state.progress.recipients()[index].last.as_ref() != Some(&outcome) {
                state.note(Event::Attempted(index, outcome));
            }
        }
        state.jobs[job.channel as usize] -= 1;
        if was_tried && state.due(job.channel).is_some() {
            state.note(Event::Due(job.channel, retry_time(job.channel, job.entry.born, clock::now())));
        }
        self.review(&job.message, &mut state);
    }

    fn deliver_locally(&self, jobs: &mut [Job], buffer: &mut Vec<u8>) -> io::Result<Vec<Outcome>> {
        let fresh = jobs[0].permit.take().filter(|(_, issued)| issued.elapsed() < PERMIT_LIFE);
        let route = &jobs[0].recipients[0].1;
        let locate = |known: Option<Permit>| {
            known.map_or_else(|| self.directory.locate(route), |permit| Ok(Ok(permit)))
        };
        let permit = match locate(fresh.map(|(permit, _)| permit))? {
            Ok(permit) => permit,
            Err(outcome) => return Ok(vec![outcome; jobs.len()]),
        };
        let (worker, time_limit) = (permit.worker, self.settings.local_time_limit);
        let mut unused = Some(permit);
        let connect = || self.directory.worker(worker)?.with_timeout(time_limit + LOCAL_GRACE);
        self.links.local.exchange(worker, connect, |link| {
            // A worker hangs up on a permit from before the directory restarted.
            let permit = match locate(unused.take())? {
                Ok(permit) => permit,
                Err(outcome) => return Ok(vec![outcome; jobs.len()]),
            };
            let request = |job: &Job, more_follow| LocalJob::Deliver {
                permit: permit.clone(),
                envelope: job.envelope(),
                time_limit,
                more_follow,
            };
            let (last, earlier) = jobs.split_last().expect("there is a job");
            for job in earlier {
                send_job(link, &request(job, true), &mut self.content(job, buffer)?)?;
            }
            hand_over(link, &request(last, false), &mut self.content(last, buffer)?)
        })
    }

    fn content<'a>(&self, job: &Job, buffer: &'a mut Vec<u8>) -> io::Result<QueuedContent<'a>> {
        Ok(QueuedContent(self.queue.content(&job.entry)?, buffer))
    }

    fn send_remotely(&self, job: &Job, buffer: &mut Vec<u8>) -> io::Result<Vec<Outcome>> {
        let content = &mut self.content(job, buffer)?;
        let job = RemoteRequest::Deliver(RemoteJob {
            envelope: job.envelope(),
            eight_bit: job.entry.eight_bit,
            waits_for_host: job.waits_for_host(),
            retry_round: self.links.retry_round.load(Relaxed),
        });
        let connect = || Link::connect(layout::REMOTE_SOCKET, REMOTE_SILENCE);
        self.links.remote.exchange((), connect, |link| hand_over(link, &job, content))
    }
}
