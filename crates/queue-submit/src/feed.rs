//! The connection to `queue-manager`: new ids go out, and finished ones come back.

use std::net::Shutdown;
use std::time::Duration;
use std::{io, thread};

use nextmail_ipc::Link;
use nextmail_ipc::submit::News;
use nextmail_mail::MessageId;
use nextmail_queue::Writer;
use nextmail_system::signals;
use parking_lot::{Condvar, Mutex};

/// A manager that falls this far behind is cut off, and finds the messages by listing the queue.
const MOST_UNSENT: usize = 500_000;

/// After one piece of news, the next gathers for this long: the manager routes a batch at once.
const GATHER: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Feed {
    /// `None` while no manager follows.
    unsent: Mutex<Option<News>>,
    changed: Condvar,
    follower: Mutex<()>,
}

impl Feed {
    /// Never waits for the manager.
    pub fn announce(&self, id: MessageId) {
        self.update(|unsent| match unsent {
            Some(news) if news.arrived.len() < MOST_UNSENT => news.arrived.push(id),
            _ => *unsent = None,
        });
    }

    pub fn serve(&self, mut incoming: Link, writer: &Writer) -> io::Result<()> {
        let _only = self.follower.lock();
        incoming.stream().set_read_timeout(None)?;
        incoming.stream().set_write_timeout(None)?;
        let mut outgoing = Link::new(incoming.stream().try_clone()?);
        self.update(|unsent| *unsent = Some(News::default()));
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut next = Some(News::default());
                while next.is_some_and(|news| outgoing.send(&news).is_ok()) {
                    thread::sleep(GATHER);
                    next = self.next_news();
                }
                let _ = outgoing.stream().shutdown(Shutdown::Both);
            });
            let ended = self.remove_finished(&mut incoming, writer);
            self.update(|unsent| *unsent = None);
            let _ = incoming.stream().shutdown(Shutdown::Both);
            ended
        })
    }

    fn remove_finished(&self, incoming: &mut Link, writer: &Writer) -> io::Result<()> {
        loop {
            let ids: Vec<MessageId> = incoming.receive()?;
            let _busy = signals::busy()?;
            writer.remove(&ids)?;
            self.update(|unsent| unsent.iter_mut().for_each(|news| news.gone.extend(&ids)));
        }
    }

    fn next_news(&self) -> Option<News> {
        let mut unsent = self.unsent.lock();
        let is_empty = |news: &News| news.arrived.is_empty() && news.gone.is_empty();
        self.changed.wait_while(&mut unsent, |unsent| unsent.as_ref().is_some_and(is_empty));
        unsent.as_mut().map(std::mem::take)
    }

    fn update(&self, change: impl FnOnce(&mut Option<News>)) {
        change(&mut self.unsent.lock());
        self.changed.notify_one();
    }
}
