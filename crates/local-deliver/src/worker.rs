//! `local-deliver`: delivers to, and answers for, the mailboxes of one owner.

use std::fs::File;
use std::io::{self, BufRead, Seek};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nextmail_control::layout;
use nextmail_dotqmail::program::{Finished, Program};
use nextmail_dotqmail::{Deliveries, Plan, Services, private_copy};
use nextmail_ipc::delivery::{Content, LocalJob};
use nextmail_ipc::mailbox::{NewConnection, PermitKey, WantRunner};
use nextmail_ipc::submit::{self, Receipt};
use nextmail_ipc::{IDLE_LIMIT, Link, Pool, inherited};
use nextmail_mail::{Envelope, Origin};
use nextmail_oneshot::SitePrograms;
use nextmail_system::descriptors::Inherited;
use nextmail_system::sandbox::Sandbox;
use nextmail_system::{Ids, signals};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::runner::Request;

/// Twice the most that `concurrencylocal` can be, to leave room for probes.
const MOST_CONNECTIONS: usize = 1024;

/// How often it looks whether it has any connection left.
const IDLE_CHECK: Duration = Duration::from_secs(5);

/// Beyond a program's own time limit.
const RUNNER_GRACE: Duration = Duration::from_secs(10);

struct Worker {
    directory: Mutex<Link>,
    runners: Pool,
    submissions: Pool,
}

pub fn run() -> anyhow::Result<()> {
    anyhow::ensure!(!Ids::current().is_root(), "mail is never delivered as root");
    let parent: UnixStream = Inherited::claim()?.one(inherited::PARENT)?;
    // A `.qmail` file may name any path, so the owner's own rights are the limit on files.
    Sandbox { read: &[], write: &["/"], network: false }.enter()?;
    signals::drain_on_term()?;
    let directory = Mutex::new(Link::new(parent.try_clone()?));
    let worker = Arc::new(Worker { directory, runners: Pool::default(), submissions: Pool::default() });
    let connections = || Arc::strong_count(&worker) - 1;

    let mut parent = Link::new(parent).with_timeout(IDLE_CHECK)?;
    loop {
        match parent.receive_with() {
            Ok((NewConnection(key), Some(socket))) if connections() < MOST_CONNECTIONS => {
                let (worker, link) = (worker.clone(), Link::new(socket.into()).with_timeout(IDLE_LIMIT)?);
                // Without a thread the connection closes, and its mail is deferred.
                let _ = thread::Builder::new().spawn(move || worker.converse(link, &key));
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && connections() > 0 => {}
            Err(_) => signals::exit_when_idle(|| {}),
        }
    }
}

impl Worker {
    fn converse(&self, mut link: Link, key: &PermitKey) -> io::Result<()> {
        let mut unreported = None;
        loop {
            let (job, mut content) = Content::receive(&mut link)?;
            let (LocalJob::Deliver { permit, .. } | LocalJob::Probe { permit }) = &job;
            let mailbox = key.open(permit).ok_or(io::ErrorKind::PermissionDenied)?;
            let LocalJob::Deliver { envelope, time_limit, more_follow, .. } = job else {
                content.report(&Plan::presence(&mailbox))?;
                continue;
            };
            let begin = || signals::busy().map(|busy| (Deliveries::new(self, time_limit), busy));
            let (mut deliveries, busy) = unreported.take().map_or_else(begin, Ok)?;
            deliveries.add(&mailbox, &envelope, &mut content);
            if more_follow {
                unreported = Some((deliveries, busy));
            } else {
                content.report(&deliveries.finish())?;
            }
        }
    }

    fn ask_runner<T: DeserializeOwned>(
        &self,
        request: &Request,
        mut message: &File,
        time_limit: Duration,
    ) -> io::Result<T> {
        let exchange = |link: &mut Link| {
            link.stream().set_read_timeout(Some(time_limit + RUNNER_GRACE))?;
            message.rewind()?;
            link.send_with(request, message.as_fd())?;
            link.receive()
        };
        self.runners.exchange((), || self.start_runner(), exchange)
    }

    fn start_runner(&self) -> io::Result<Link> {
        let (near, far) = UnixStream::pair()?;
        self.directory.lock().send_with(&WantRunner, far.as_fd())?;
        Ok(Link::new(near))
    }
}

impl Services for &Worker {
    fn run(&mut self, program: &Program, message: &File) -> io::Result<Finished> {
        let report: Result<Finished, String> =
            self.ask_runner(&Request::Run(program.clone()), message, program.time_limit)?;
        report.map_err(io::Error::other)
    }

    fn queue(&mut self, envelope: &Envelope, message: &mut dyn BufRead) -> Receipt {
        if SitePrograms::filter_the_queue() {
            return self.ask_runner(
                &Request::Forward(envelope.clone()),
                &private_copy(message)?,
                submit::TIMEOUT,
            )?;
        }
        let idle = self.submissions.take_open(&());
        let mut link = idle.map_or_else(|| Link::connect(layout::SUBMIT_SOCKET, submit::TIMEOUT), Ok)?;
        let receipt = submit::send(&mut link, &Origin::Forward, envelope, message)?;
        self.submissions.put((), link);
        receipt
    }
}
