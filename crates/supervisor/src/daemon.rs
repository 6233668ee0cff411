//! One long-lived program, and when to start it again.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use nextmail_control::{Accounts, layout};
use nextmail_oneshot::SitePrograms;
use nextmail_system::signals::Signal;
use nextmail_system::{Ids, disk, log};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;

use crate::sockets;

/// The wait before a restart doubles between these, and is forgotten once a program has stayed up.
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
const STAYED_UP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    QueueSubmit,
    Directoryd,
    RemoteSend,
    RemoteRunner,
    BounceRunner,
    SmtpRunner,
    QueueManager,
    Smtpd,
}

impl Kind {
    /// The programs that a site needs.
    pub fn needed(programs: &SitePrograms, has_ports: bool) -> impl Iterator<Item = Self> {
        let kinds = [
            (Self::QueueSubmit, true),
            (Self::Directoryd, true),
            (Self::RemoteSend, programs.remote.is_none()),
            (Self::RemoteRunner, programs.remote.is_some()),
            (Self::BounceRunner, programs.queue.is_some()),
            (Self::SmtpRunner, has_ports),
            (Self::QueueManager, true),
            (Self::Smtpd, has_ports),
        ];
        kinds.into_iter().filter_map(|(kind, is_needed)| is_needed.then_some(kind))
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::QueueSubmit => "queue-submit",
            Self::Directoryd => "directoryd",
            Self::RemoteSend => "remote-send",
            Self::RemoteRunner => "remote-runner",
            Self::BounceRunner | Self::SmtpRunner => "queue-runner",
            Self::QueueManager => "queue-manager",
            Self::Smtpd => "smtpd",
        }
    }

    /// Whether it only does what other programs ask.
    pub fn is_helper(self) -> bool {
        !matches!(self, Self::QueueManager | Self::Smtpd)
    }
}

pub struct Daemon {
    pub kind: Kind,
    pub ids: Ids,
    /// It outlives the program, so callers wait through a restart instead of failing.
    pub socket: Option<UnixListener>,
    /// It outlives the program too, which keeps its last good settings there. We never read it.
    pub last_good: File,
    state: State,
    delay: Duration,
    is_stopping: bool,
    /// Earlier copies that are finishing their sessions.
    replaced: Vec<Pid>,
}

#[derive(Clone, Copy)]
enum State {
    StartsAt(Instant),
    Running(Pid, Instant),
}

impl Daemon {
    pub fn new(kind: Kind, accounts: &Accounts) -> anyhow::Result<Self> {
        // A socket that several users need is open to all, and its server checks who calls.
        let (ids, socket) = match kind {
            Kind::QueueSubmit => (accounts.qmailq, Some((layout::SUBMIT_SOCKET, None))),
            Kind::Directoryd => (accounts.qmailp, Some((layout::DIRECTORY_SOCKET, None))),
            Kind::BounceRunner => {
                (accounts.qmails, Some((layout::BOUNCE_RUNNER_SOCKET, Some(accounts.qmails))))
            }
            Kind::SmtpRunner => (accounts.qmaild, Some((layout::SMTP_RUNNER_SOCKET, Some(accounts.qmaild)))),
            Kind::RemoteSend | Kind::RemoteRunner => {
                (accounts.qmailr, Some((layout::REMOTE_SOCKET, Some(accounts.qmails))))
            }
            Kind::QueueManager => (accounts.qmails, Some((layout::MANAGER_SOCKET, Some(accounts.qmails)))),
            Kind::Smtpd => (accounts.qmaild, None),
        };
        let socket = socket.map(|(path, only_caller)| sockets::bind_unix(path, only_caller)).transpose()?;
        let state = State::StartsAt(Instant::now());
        Ok(Self {
            kind,
            ids,
            socket,
            last_good: disk::nameless_file()?,
            state,
            delay: FIRST_DELAY,
            is_stopping: false,
            replaced: Vec::new(),
        })
    }

    /// Waits until a program connects to its socket.
    pub fn wait_for_caller(&self) {
        let sockets = self.socket.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        let mut sockets: Vec<_> = sockets.collect();
        while poll(&mut sockets, PollTimeout::NONE) == Err(Errno::EINTR) {}
    }

    pub fn start_time(&self) -> Option<Instant> {
        match self.state {
            State::StartsAt(time) if !self.is_stopping => Some(time),
            _ => None,
        }
    }

    pub fn start(&mut self, launch: impl FnOnce(&Self) -> io::Result<Pid>) {
        match launch(self) {
            Ok(pid) => self.state = State::Running(pid, Instant::now()),
            Err(error) => self.back_off(&format!("cannot be started: {error}")),
        }
    }

    pub fn note_exit(&mut self, status: WaitStatus) {
        self.replaced.retain(|&pid| Some(pid) != status.pid());
        let State::Running(pid, since) = self.state else { return };
        if status.pid() != Some(pid) {
            return;
        }
        if since.elapsed() > STAYED_UP {
            self.delay = FIRST_DELAY;
        }
        match status {
            _ if self.is_stopping => self.state = State::StartsAt(Instant::now()),
            WaitStatus::Signaled(_, signal, _) => self.back_off(&format!("was killed by {signal}")),
            WaitStatus::Exited(_, code) => self.back_off(&format!("exited with {code}")),
            _ => {}
        }
    }

    fn back_off(&mut self, event: &str) {
        log::alert(format_args!("{} {event}; starting it again in {:?}", self.kind.program(), self.delay));
        self.state = State::StartsAt(Instant::now() + self.delay);
        self.delay = (self.delay * 2).min(LONGEST_DELAY);
    }

    pub fn signal(&self, signal: Signal) {
        if let State::Running(pid, _) = self.state {
            // It can only have exited, which `note_exit` is about to hear.
            let _ = nix::sys::signal::kill(pid, signal);
        }
    }

    /// Starts a new copy, and lets this one finish.
    pub fn replace(&mut self) {
        self.signal(Signal::SIGUSR1);
        if let State::Running(pid, _) = std::mem::replace(&mut self.state, State::StartsAt(Instant::now())) {
            self.replaced.push(pid);
        }
    }

    pub fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.signal(Signal::SIGTERM);
            self.replaced.iter().for_each(|&pid| _ = nix::sys::signal::kill(pid, Signal::SIGTERM));
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.is_stopping && matches!(self.state, State::StartsAt(_)) && self.replaced.is_empty()
    }
}
