//! The threads that run one channel's jobs. They are started as the load needs them.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_queue::Channel;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::delivery::Job;
use crate::lanes::Lanes;
use crate::{Manager, ManagerSettings};

/// The most that a message waits for others to the same mailbox.
const REST: Duration = Duration::from_millis(20);

/// Fresh jobs in one lane, and as many retries.
const MOST_WAITING: usize = 5000;

pub struct Slots {
    limit: usize,
    inner: Mutex<Inner>,
    work: Condvar,
    finished: Condvar,
    rest_begun: Condvar,
}

struct Inner {
    lanes: Lanes<Job>,
    /// Soonest first.
    resting: VecDeque<(Instant, BString)>,
    threads: usize,
    /// A thread has been called and has not yet looked for work. It will call the next.
    called: bool,
    closed: bool,
}

impl Slots {
    pub fn new(channel: Channel, settings: &ManagerSettings) -> Self {
        let limit = settings.concurrency[channel as usize];
        let widest = if channel == Channel::Remote { settings.per_host } else { limit.max(1) };
        let inner = Inner {
            lanes: Lanes::new(limit, widest),
            resting: VecDeque::new(),
            threads: 0,
            called: false,
            closed: false,
        };
        Self {
            limit,
            inner: Mutex::new(inner),
            work: Condvar::new(),
            finished: Condvar::new(),
            rest_begun: Condvar::new(),
        }
    }

    pub fn push(&'static self, manager: &'static Manager, job: Job) {
        let mut inner = self.inner.lock();
        let (lane, group, is_fresh) = (job.lane.clone(), job.group.clone(), job.is_fresh);
        inner.lanes.push(&lane, &group, job, is_fresh);
        self.call_thread(manager, &mut inner);
    }

    pub fn withdraw(&'static self, manager: &'static Manager, is_chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
        let mut inner = self.inner.lock();
        let jobs = inner.lanes.withdraw(is_chosen);
        self.call_thread(manager, &mut inner);
        jobs
    }

    /// Whether the job's lane has as many waiting as are kept in memory.
    pub fn is_full(&self, job: &Job) -> bool {
        self.inner.lock().lanes.waiting_in(&job.lane, job.is_fresh) >= MOST_WAITING
    }

    pub fn waiting_retries(&self) -> usize {
        self.inner.lock().lanes.waiting_retries
    }

    /// No more jobs start.
    pub fn close(&self) {
        self.inner.lock().closed = true;
    }

    pub fn wait_until_idle(&self) {
        self.finished.wait_while(&mut self.inner.lock(), |inner| inner.lanes.running > 0);
    }

    /// Needs a thread of its own.
    pub fn end_rests(&'static self, manager: &'static Manager) {
        let mut inner = self.inner.lock();
        loop {
            let now = Instant::now();
            while let Some((_, lane)) = inner.resting.pop_front_if(|(until, _)| *until <= now) {
                inner.lanes.end_rest(&lane);
            }
            self.call_thread(manager, &mut inner);
            match inner.resting.front() {
                // A little late, so that one waking serves many.
                Some(&(until, _)) => {
                    MutexGuard::unlocked(&mut inner, || thread::sleep(until - now + REST / 10))
                }
                None => self.rest_begun.wait(&mut inner),
            }
        }
    }

    fn gather(&self, inner: &mut Inner, leader: &Job) -> Vec<Job> {
        let is_alike =
            |other: &Job| other.may_share_slot() && other.recipients[0].1 == leader.recipients[0].1;
        let (followers, begins_rest) = inner.lanes.pop_followers(&leader.lane, is_alike);
        if begins_rest {
            inner.resting.push_back((Instant::now() + REST, leader.lane.clone()));
            self.rest_begun.notify_one();
        }
        followers
    }

    fn call_thread(&'static self, manager: &'static Manager, inner: &mut Inner) {
        if inner.called || !inner.lanes.may_have_work() {
            return;
        }
        inner.called = self.work.notify_one();
        if !inner.called && inner.threads < self.limit {
            (inner.threads, inner.called) = (inner.threads + 1, true);
            manager.starter.start(move || self.work(manager));
        }
    }

    fn work(&'static self, manager: &'static Manager) {
        let mut buffer = Vec::new();
        let mut inner = self.inner.lock();
        inner.called = false;
        loop {
            let Some(job) = (!inner.closed).then(|| inner.lanes.pop()).flatten() else {
                self.work.wait(&mut inner);
                inner.called = false;
                continue;
            };
            let lane = job.lane.clone();
            let mut jobs = if job.may_share_slot() { self.gather(&mut inner, &job) } else { Vec::new() };
            jobs.insert(0, job);
            self.call_thread(manager, &mut inner);
            let done = MutexGuard::unlocked(&mut inner, || manager.run_jobs(jobs, &mut buffer));
            inner.lanes.finish(&lane, done);
            self.finished.notify_one();
        }
    }
}
