//! `supervisor`: binds the sockets, starts each program as its own user, and restarts it.
//! It reads control files, TLS keys and one small request from `directoryd`; never mail or the network.

pub mod start;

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
use nextmail_control::{Accounts, LAST_GOOD, Reloadable, Settings, layout};
use nextmail_ipc::spawn::{self, Role, Spawn};
use nextmail_ipc::{Link, inherited};
use nextmail_oneshot::SitePrograms;
use nextmail_system::signals::{Signal, Signals};
use nextmail_system::{Ids, descriptors, log, process, sandbox};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use daemon::{Daemon, Kind};
use sockets::Ports;

/// How long running deliveries get to finish after SIGTERM.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// How long the supervisor of a `qmail-send` that has just exited may take to follow it.
const LOCK_WAIT: Duration = Duration::from_secs(70);

enum Event {
    Signal(Signal),
    Spawn(Spawn, OwnedFd),
    Called(Daemon),
}

struct Supervisor {
    accounts: Accounts,
    programs: SitePrograms,
    /// `None` under `qmail-start`, where the site's own run scripts listen.
    listeners: Option<Reloadable<Listeners>>,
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
    check_may_start(&accounts)?;
    if !accounts.separated {
        log::warning("started without root: every program runs as this one user");
    }
    sandbox::shortfall().into_iter().for_each(log::warning);
    let is_for_qmail_start = std::env::args_os().nth(1).is_some_and(|option| option == start::OPTION);
    let _only_supervisor = lock(if is_for_qmail_start { LOCK_WAIT } else { Duration::ZERO })?;

    let (programs, mut ports) = (SitePrograms::load()?, Ports::default());
    let listeners = (!is_for_qmail_start).then(Reloadable::<Listeners>::load).transpose()?;
    if let Some(listeners) = &listeners {
        ports.update(&listeners.current())?;
    }
    let kinds = || Kind::needed(&programs, listeners.is_some());
    let mut daemons =
        reserve::lend_to(|| kinds().map(|kind| Daemon::new(kind, &accounts)).collect::<Result<Vec<_>, _>>())?;
    let (events, inbox) = mpsc::channel();
    for manager in daemons.extract_if(.., |daemon| is_for_qmail_start && daemon.kind == Kind::QueueManager) {
        let events = events.clone();
        start::hand_over(manager.socket.context("the manager has a socket")?, move || {
            _ = events.send(Event::Signal(SIGTERM))
        })?;
    }
    // Without a filter it is needed only for control/tcprules, which may appear at any time.
    let waits = |daemon: &mut Daemon| daemon.kind == Kind::SmtpRunner && programs.queue.is_none();
    for runner in daemons.extract_if(.., waits) {
        let events = events.clone();
        thread::spawn(move || {
            runner.wait_for_caller();
            _ = events.send(Event::Called(runner));
        });
    }
    let mut supervisor = Supervisor {
        accounts,
        programs,
        listeners,
        ports,
        daemons,
        events: events.clone(),
        drain_deadline: None,
    };
    thread::spawn(move || while events.send(Event::Signal(signals.next())).is_ok() {});

    while let Some(next_look) = supervisor.tend() {
        match inbox.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
            Ok(Event::Spawn(request, socket)) => supervisor.start_for_owner(request, &socket),
            Ok(Event::Called(daemon)) => supervisor.daemons.push(daemon),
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

fn check_may_start(accounts: &Accounts) -> anyhow::Result<()> {
    match (Ids::current().is_root(), accounts.separated) {
        (true, false) => bail!(
            "control/ids is missing, so this installation must be run by the user who made it, not by root"
        ),
        (false, true) => {
            bail!("this installation has a user for each program (control/ids), so only root can run it")
        }
        _ if Path::new(layout::HANDOVER_MARK).exists() => {
            bail!("the queue is changing hands; run `nextmail adopt` again to finish")
        }
        _ => Ok(()),
    }
}

fn lock(patience: Duration) -> anyhow::Result<File> {
    let (file, start) =
        (File::create(layout::SUPERVISOR_LOCK).context(layout::SUPERVISOR_LOCK)?, Instant::now());
    while file.try_lock().is_err() {
        anyhow::ensure!(start.elapsed() < patience, "NextMail is already running here");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

fn command(program: &str, programs: &SitePrograms) -> Command {
    let mut command = Command::new(layout::in_bin(program));
    command.stdin(Stdio::null()).envs(programs.variables());
    if program != Kind::Directoryd.program() {
        command.env_remove(layout::DEFAULT_DELIVERY_VARIABLE);
    }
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
                daemon.start(|daemon| launch(daemon, &self.programs, &self.ports, &self.events));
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
        let Some(listeners) = self.listeners.as_ref().filter(|_| self.drain_deadline.is_none()) else {
            return;
        };
        listeners.reload();
        match self.ports.update(&listeners.current()) {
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
        let mut command = command(program, &self.programs);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        if let Err(error) = process::spawn(&mut command, owner, &[(inherited::PARENT, socket.as_fd())]) {
            log::alert(format_args!("cannot start {program} as {owner}: {error}"));
        }
    }
}

fn launch(
    daemon: &Daemon,
    programs: &SitePrograms,
    ports: &Ports,
    events: &Sender<Event>,
) -> io::Result<nix::unistd::Pid> {
    let (near, far) = UnixStream::pair()?;
    let mut passed: Vec<_> =
        daemon.socket.iter().map(|socket| (inherited::LISTENER, socket.as_fd())).collect();
    passed.push((LAST_GOOD, daemon.last_good.as_fd()));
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
    process::spawn(&mut command(daemon.kind.program(), programs), daemon.ids, &passed)
}
