//! The threads that run one channel's jobs. They are started as the load needs them.

use nextmail_queue::Channel;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::delivery::Job;
use crate::lanes::Lanes;
use crate::{Manager, ManagerSettings};

pub struct Slots {
    limit: usize,
    inner: Mutex<Inner>,
    work: Condvar,
    finished: Condvar,
}

struct Inner {
    lanes: Lanes<Job>,
    threads: usize,
    /// A thread has been called and has not yet looked for work. It will call the next.
    called: bool,
    closed: bool,
}

impl Slots {
    pub fn new(channel: Channel, settings: &ManagerSettings) -> Self {
        let limit = settings.concurrency[channel as usize];
        let widest = if channel == Channel::Remote { settings.per_host } else { limit.max(1) };
        let inner = Inner { lanes: Lanes::new(limit, widest), threads: 0, called: false, closed: false };
        Self { limit, inner: Mutex::new(inner), work: Condvar::new(), finished: Condvar::new() }
    }

    pub fn push(&'static self, manager: &'static Manager, job: Job) {
        let mut inner = self.inner.lock();
        let (lane, is_fresh) = (job.lane.clone(), job.is_fresh);
        inner.lanes.push(lane, job, is_fresh);
        self.call_thread(manager, &mut inner);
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
            self.call_thread(manager, &mut inner);
            let lane = job.lane.clone();
            let was_deferred = MutexGuard::unlocked(&mut inner, || manager.run_job(job, &mut buffer));
            inner.lanes.finish(lane, was_deferred);
            self.finished.notify_one();
        }
    }
}
