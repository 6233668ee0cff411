//! The connection to `queue-submit`: new ids come in, and finished ones go back.

use std::time::Duration;
use std::{io, thread};

use nextmail_control::layout;
use nextmail_ipc::Link;
use nextmail_ipc::submit::{FRAME_LIMIT, News, Request};
use nextmail_mail::MessageId;
use nextmail_system::{log, process};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Manager;

/// Each report costs a flush of the journal, so finished ids gather for this long after one.
const GATHER: Duration = Duration::from_millis(3);
const MOST_IN_REPORT: usize = 10_000;
const RECONNECT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Feed {
    inner: Mutex<Inner>,
    changed: Condvar,
}

#[derive(Default)]
struct Inner {
    outgoing: Option<Link>,
    unreported: Vec<MessageId>,
    /// Reported, and not yet said to be gone. One report is out at a time.
    reported: Vec<MessageId>,
}

impl Feed {
    pub fn finished(&self, id: MessageId) {
        let mut inner = self.inner.lock();
        inner.unreported.push(id);
        if inner.reported.is_empty() {
            self.changed.notify_all();
        }
    }

    pub fn wait_until_idle(&self) {
        self.changed
            .wait_while(&mut self.inner.lock(), |inner| inner.unreported.len() + inner.reported.len() > 0);
    }

    fn update(&self, change: impl FnOnce(&mut Inner)) {
        change(&mut self.inner.lock());
        self.changed.notify_all();
    }
}

impl Manager {
    pub(crate) fn follow_queue(&'static self) {
        loop {
            let Err(error) = self.follow();
            if !Link::is_closed(&error) {
                log::warning(format_args!("cannot follow the queue: {error}"));
            }
            self.feed.update(|inner| {
                inner.outgoing = None;
                inner.unreported.append(&mut inner.reported);
            });
            thread::sleep(RECONNECT);
        }
    }

    fn follow(&'static self) -> io::Result<std::convert::Infallible> {
        let socket = std::os::unix::net::UnixStream::connect(layout::SUBMIT_SOCKET)?;
        let mut incoming = Link::new(socket.try_clone()?).with_limit(FRAME_LIMIT);
        // The first news says that the journal has been replayed, and that no later arrival is missed.
        incoming.ask::<News>(&Request::Follow)?;
        self.feed.update(|inner| inner.outgoing = Some(Link::new(socket)));
        thread::spawn(|| {
            process::lower_thread_priority();
            if let Err(error) = self.scan() {
                log::fatal(format_args!("cannot list the queue: {error}"));
            }
        });
        loop {
            let News { arrived, gone } = incoming.receive()?;
            self.attempt(&arrived);
            if !gone.is_empty() {
                for &id in &gone {
                    self.queue.forget(id);
                    self.schedule.forget(id);
                }
                self.log.ended(&gone);
                self.feed.update(|inner| inner.reported.clear());
            }
        }
    }

    pub(crate) fn report_finished(&self) {
        let mut inner = self.feed.inner.lock();
        loop {
            let Inner { outgoing, unreported, reported } = &mut *inner;
            let Some(link) = outgoing.as_mut().filter(|_| reported.is_empty() && !unreported.is_empty())
            else {
                self.feed.changed.wait(&mut inner);
                continue;
            };
            reported.extend(unreported.drain(..unreported.len().min(MOST_IN_REPORT)));
            // If this fails, so does the reading side, which starts afresh.
            let _ = link.send(reported);
            MutexGuard::unlocked(&mut inner, || thread::sleep(GATHER));
        }
    }
}
