//! `queue-submit`: takes messages from the other programs and commits them to the queue.

pub mod one_shot;
pub mod runner;

mod feed;
mod inspection;
mod submission;

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{io, thread};

use anyhow::Context;
use nextmail_control::{Accounts, Settings, layout};
use nextmail_ipc::submit::{self, Request};
use nextmail_ipc::{Link, inherited};
use nextmail_queue::Writer;
use nextmail_system::sandbox::Sandbox;
use nextmail_system::signals::{self, Signal, Signals};
use nextmail_system::{log, process};

use feed::Feed;
use submission::Submission;

/// Connections at once from one UID. `smtpd` has a limit of its own.
const CONNECTIONS_PER_USER: usize = 512;

struct Submitter {
    accounts: Accounts,
    writer: Writer,
    feed: Feed,
}

pub fn run() -> anyhow::Result<()> {
    process::exit_on_panic();
    let signals = Signals::block(&[Signal::SIGTERM, Signal::SIGHUP])?;
    let listener: UnixListener = nextmail_control::inherit()?.one(inherited::LISTENER)?;
    let accounts = Accounts::load()?;
    Sandbox { read: &[], write: &[layout::QUEUE], network: false }.enter()?;
    let writer = Writer::open(Path::new(layout::QUEUE)).context("cannot open the queue")?;
    let submitter = Submitter { accounts, writer, feed: Feed::default() };

    let allowance = |uid| if uid == accounts.qmaild.uid { usize::MAX } else { CONNECTIONS_PER_USER };
    thread::scope(|scope| {
        scope.spawn(|| submitter.writer.keep_tidy());
        scope.spawn(|| nextmail_ipc::serve(&listener, allowance, |link, uid| submitter.converse(link, uid)));
        while signals.next() != Signal::SIGTERM {}
        signals::exit_when_idle(|| {
            if let Err(error) = submitter.writer.wipe() {
                log::fatal(format_args!("cannot sync the queue: {error}"));
            }
        })
    })
}

impl Submitter {
    fn converse(&self, link: Link, uid: u32) -> io::Result<()> {
        let mut link = link.with_limit(submit::FRAME_LIMIT);
        let mut unfinished = None;
        loop {
            let (origin, content, envelope) = match link.receive()? {
                Request::Piece { origin, content, envelope } => (origin, content, envelope),
                Request::Deposited(id) => {
                    self.feed.announce(id);
                    continue;
                }
                Request::Follow if uid == self.accounts.qmails.uid => {
                    return self.feed.serve(link, &self.writer);
                }
                Request::Follow => return Err(io::Error::other("only queue-manager may follow the queue")),
                Request::Rule { .. } => return Err(io::Error::other("only queue-runner reads rules")),
            };
            let was_waiting = unfinished.is_some();
            let mut submission =
                unfinished.take().map_or_else(|| Submission::begin(self, uid, origin), Ok)?;
            submission.write(content);
            let Some(envelope) = envelope else {
                // The rest comes at the pace of a network client, and its server sets the deadline.
                if !was_waiting {
                    link.stream().set_read_timeout(Some(submit::LONGEST_PAUSE))?;
                }
                unfinished = Some(submission);
                continue;
            };
            let _busy = signals::busy()?;
            let receipt = submission.commit(envelope);
            let answered = link.send(&receipt);
            if let Ok(queued) = receipt {
                self.feed.announce(queued.id);
            }
            answered?;
            if was_waiting {
                link.stream().set_read_timeout(Some(nextmail_ipc::IDLE_LIMIT))?;
            }
        }
    }
}
