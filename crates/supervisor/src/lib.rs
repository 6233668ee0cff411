//! `supervisor`: binds the sockets, starts each program as its own user, and restarts it.
//! It reads control files, TLS keys and one small request from `directoryd`; never mail or the network.

mod certificates;
mod daemon;
mod reserve;
mod sockets;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, bail};
use nextmail_control::listen::Listeners;
use nextmail_control::{Accounts, Reloadable, Settings, layout};
use nextmail_ipc::spawn::{self, Role, Spawn};
use nextmail_ipc::{Link, inherited};
use nextmail_system::signals::{Signal, Signals};
use nextmail_system::{Ids, descriptors, log, process, sandbox};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use daemon::{Daemon, Kind};
use sockets::Ports;

/// How long running deliveries get to finish after SIGTERM.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

enum Event {
    Signal(Signal),
    Spawn(Spawn, OwnedFd),
}

struct Supervisor {
    accounts: Accounts,
    listeners: Reloadable<Listeners>,
    ports: Ports,
    daemons: Vec<Daemon>,
    events: Sender<Event>,
    drain_deadline: Option<Instant>,
}

pub fn run() -> anyhow::Result<()> {
    use Signal::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGTERM};
    process::exit_on_panic();
    let signals = Signals::block(&[SIGTERM, SIGINT, SIGHUP, SIGALRM, SIGCHLD])?;
    descriptors::hide_inherited()?;
    descriptors::raise_limit()?;
    let accounts = Accounts::load()?;
    check_user(&accounts)?;
    let only_supervisor = File::create(layout::SUPERVISOR_LOCK).context(layout::SUPERVISOR_LOCK)?;
    only_supervisor.try_lock().ok().context("NextMail is already running here")?;

    let listeners = Reloadable::<Listeners>::load()?;
    let mut ports = Ports::default();
    ports.update(&listeners.current())?;
    let daemons =
        reserve::lend_to(|| Kind::ALL.into_iter().map(|kind| Daemon::new(kind, &accounts)).collect())?;
    let (events, inbox) = mpsc::channel();
    let mut supervisor =
        Supervisor { accounts, listeners, ports, daemons, events: events.clone(), drain_deadline: None };
    thread::spawn(move || while events.send(Event::Signal(signals.next())).is_ok() {});

    while let Some(next_look) = supervisor.tend() {
        match inbox.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
            Ok(Event::Spawn(request, socket)) => supervisor.start_for_owner(request, &socket),
            Ok(Event::Signal(SIGCHLD)) => supervisor.reap(),
            Ok(Event::Signal(SIGHUP)) => supervisor.reload(),
            Ok(Event::Signal(SIGALRM)) => supervisor.signal(Kind::QueueManager, SIGALRM),
            // A second interrupt means that the admin will not wait.
            Ok(Event::Signal(SIGINT)) if supervisor.drain_deadline.is_some() => break,
            Ok(Event::Signal(_)) => _ = supervisor.drain_deadline.get_or_insert(Instant::now() + DRAIN_LIMIT),
            Err(_) => {}
        }
    }
    supervisor.daemons.iter().for_each(|daemon| daemon.signal(Signal::SIGKILL));
    Ok(())
}

fn check_user(accounts: &Accounts) -> anyhow::Result<()> {
    match (Ids::current().is_root(), accounts.separated) {
        (true, true) => {}
        (true, false) => bail!(
            "control/ids is missing, so this installation must be run by the user who made it, not by root"
        ),
        (false, true) => {
            bail!("this installation has a user for each program (control/ids), so only root can run it")
        }
        (false, false) => log::warning("started without root: every program runs as this one user"),
    }
    sandbox::shortfall().into_iter().for_each(log::warning);
    Ok(())
}

fn command(program: &str) -> Command {
    let mut command = Command::new(Path::new(layout::BIN).join(program));
    command.stdin(Stdio::null());
    command
}

impl Supervisor {
    /// Starts or stops what is due. Returns when to look again, or `None` to exit.
    fn tend(&mut self) -> Option<Instant> {
        let mut next_look = Instant::now() + Duration::from_secs(3600);
        if let Some(deadline) = self.drain_deadline {
            self.ports = Ports::default();
            self.daemons.retain(|daemon| !daemon.has_stopped());
            // The programs that take in work stop first, while those that they need stay up.
            let only_helpers = self.daemons.iter().all(|daemon| daemon.kind.is_helper());
            self.daemons
                .iter_mut()
                .filter(|daemon| only_helpers || !daemon.kind.is_helper())
                .for_each(Daemon::stop);
            if self.daemons.iter().any(Daemon::has_stopped) {
                return Some(Instant::now());
            }
            if self.daemons.is_empty() || Instant::now() >= deadline {
                return None;
            }
            next_look = deadline;
        }
        for daemon in &mut self.daemons {
            if daemon.start_time().is_some_and(|time| time <= Instant::now()) {
                daemon.start(|daemon| launch(daemon, &self.ports, &self.events));
            }
            next_look = next_look.min(daemon.start_time().unwrap_or(next_look));
        }
        Some(next_look)
    }

    fn reap(&mut self) {
        while let Ok(status @ (WaitStatus::Exited(..) | WaitStatus::Signaled(..))) =
            waitpid(None, Some(WaitPidFlag::WNOHANG))
        {
            self.daemons.iter_mut().for_each(|daemon| daemon.note_exit(status));
        }
    }

    fn signal(&self, kind: Kind, signal: Signal) {
        self.daemons.iter().filter(|daemon| daemon.kind == kind).for_each(|daemon| daemon.signal(signal));
    }

    fn reload(&mut self) {
        self.signal(Kind::QueueManager, Signal::SIGHUP);
        if self.drain_deadline.is_some() {
            return;
        }
        self.listeners.reload();
        match self.ports.update(&self.listeners.current()) {
            Ok(true) => {
                self.daemons.iter_mut().filter(|daemon| daemon.kind == Kind::Smtpd).for_each(Daemon::replace)
            }
            Ok(false) => {}
            Err(error) => log::warning(format_args!("{error:#}; keeping the ports that are open")),
        }
    }

    fn start_for_owner(&self, Spawn { role, owner }: Spawn, socket: &OwnedFd) {
        if !self.accounts.may_own_mail(owner) {
            return log::alert(format_args!("refused to start a program as {owner}"));
        }
        let program = if role == Role::Runner { "runner" } else { "local-deliver" };
        // No log: an owner could forge lines in it.
        let mut command = command(program);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        if let Err(error) = process::spawn(&mut command, owner, &[(inherited::PARENT, socket.as_fd())]) {
            log::alert(format_args!("cannot start {program} as {owner}: {error}"));
        }
    }
}

fn launch(daemon: &Daemon, ports: &Ports, events: &Sender<Event>) -> io::Result<nix::unistd::Pid> {
    let (near, far) = UnixStream::pair()?;
    let mut passed: Vec<_> =
        daemon.socket.iter().map(|socket| (inherited::LISTENER, socket.as_fd())).collect();
    match daemon.kind {
        Kind::Smtpd => {
            passed.extend(ports.descriptors().chain([(inherited::PARENT, far.as_fd())]));
            thread::Builder::new().spawn(|| certificates::keep_sending(Link::new(near)))?;
        }
        Kind::Directoryd => {
            passed.push((inherited::PARENT, far.as_fd()));
            let (mut requests, events) = (Link::new(near).with_limit(spawn::FRAME_LIMIT), events.clone());
            thread::Builder::new().spawn(move || {
                while let Ok((request, Some(socket))) = requests.receive_with()
                    && events.send(Event::Spawn(request, socket)).is_ok()
                {}
            })?;
        }
        _ => {}
    }
    process::spawn(&mut command(daemon.kind.program()), daemon.ids, &passed)
}
