//! Stopping the site's `qmail-send`, qmail's or ours, and starting it again in the same way.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, iter, thread};

use anyhow::{Context, Result, ensure};
use nextmail_control::{Accounts, layout};
use nextmail_install::open_without_following;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::processes::{self, Process};
use crate::script::Script;
use crate::services::{self, Kind};

pub const SEND_MUTEX: &str = "queue/lock/sendmutex";
const START_WAIT: Duration = Duration::from_secs(30);

/// In `supervise/status`, whether the service is wanted up or down.
const WANT_OFFSET: usize = 17;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Restart {
    /// A service directory of daemontools or runit.
    Service(PathBuf),
    /// The arguments of `qmail-start`, its environment, and the file that took its output.
    Command { arguments: Vec<OsString>, environment: Vec<(OsString, OsString)>, log: PathBuf },
    /// What the admin must run.
    ByHand(String),
}

/// While it exists, neither qmail nor NextMail can work on the queue.
pub struct Stopped {
    _locks: Vec<File>,
}

fn senders(accounts: &Accounts) -> Vec<Process> {
    let program = files::identity(layout::in_bin("qmail-send"));
    let is_here = |process: &Process| process.works_in(layout::QUEUE) || process.works_in(".");
    // The name finds one whose program has been upgraded under it.
    let is_sender = |process: &Process| {
        process.name() == "qmail-send" || program.is_some() && process.program() == program
    };
    let is_qmails = |process: &Process| process.uid() == Some(accounts.qmails.uid);
    processes::all().filter(is_here).filter(is_sender).filter(is_qmails).collect()
}

fn supervisors() -> Vec<Process> {
    let mut found = processes::running(files::identity(layout::in_bin("supervisor")));
    found.retain(|process| process.works_in(".") && process.is_roots());
    found
}

/// Whether a `qmail-send` or a supervisor runs here. Only root can tell.
pub fn is_delivering(accounts: &Accounts) -> bool {
    !senders(accounts).is_empty() || !supervisors().is_empty()
}

/// A supervisor of `nextmail run`. One that serves `qmail-start` has an option, and follows `qmail-send`.
fn is_standalone(supervisor: &Process) -> bool {
    supervisor.arguments().len() == 1
}

/// A supervisor further up counts only if its script starts qmail: it may be that of a login shell.
fn service_of(process: Process) -> Option<PathBuf> {
    let ancestors = iter::successors(process.parent(), |ancestor| ancestor.parent());
    let (depth, directory) = ancestors
        .enumerate()
        .find_map(|(depth, ancestor)| Some((depth, ancestor.supervised_directory()?)))?;
    (depth == 0 || Script::read(&directory.join("run")).runs("qmail-start")).then_some(directory)
}

fn open_control(service: &Path) -> io::Result<File> {
    // With no supervisor to read it, this fails at once.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    let pipe =
        File::options().write(true).custom_flags(flags.bits()).open(service.join("supervise/control"))?;
    if pipe.metadata()?.file_type().is_fifo() {
        Ok(pipe)
    } else {
        Err(io::Error::other("supervise/control is not a FIFO"))
    }
}

fn is_wanted_up(service: &Path) -> bool {
    let status = fs::read(service.join("supervise/status")).unwrap_or_default();
    status.get(WANT_OFFSET) == Some(&b'u') && open_control(service).is_ok()
}

fn quoted(word: impl AsRef<Path>) -> String {
    match word.as_ref().to_string_lossy() {
        word if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "/.-_".contains(c)) => {
            word.into()
        }
        word => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

fn command_line(arguments: &[OsString]) -> String {
    let program = std::path::absolute(layout::in_bin("qmail-start")).unwrap_or_default();
    iter::once(quoted(program)).chain(arguments.iter().map(quoted)).collect::<Vec<_>>().join(" ")
}

impl Restart {
    pub fn find(accounts: &Accounts) -> Self {
        if let Some(supervisor) = supervisors().into_iter().find(is_standalone) {
            let root = std::env::current_dir().unwrap_or_default();
            let by_hand = || Self::ByHand(format!("nextmail --root {} run", quoted(root)));
            return service_of(supervisor).map_or_else(by_hand, Self::Service);
        }
        if let Some(&sender) = senders(accounts).first() {
            return service_of(sender).map_or_else(|| Self::as_started(sender, accounts), Self::Service);
        }
        let sending = services::find(accounts).into_iter().filter(|service| service.kind == Kind::Send);
        let scripts: Vec<_> = sending.filter_map(|service| service.script).collect();
        let mut directories = scripts.iter().filter_map(|script| script.parent());
        if let Some(restarting) = directories.clone().find(|directory| is_wanted_up(directory)) {
            return Self::Service(restarting.into());
        }
        Self::ByHand(match (directories.find(|directory| open_control(directory).is_ok()), scripts.first()) {
            (Some(down), _) => format!("svc -u {}", quoted(down)),
            (None, Some(script)) => format!("{} &", quoted(script)),
            (None, None) => format!("{} &", command_line(&[])),
        })
    }

    /// `qmail-start` has become `qmail-send`, and its arguments live on in its children.
    fn as_started(sender: Process, accounts: &Accounts) -> Self {
        let groups = sender.text("cgroup");
        if let Some(unit) =
            groups.split(['/', '\n']).find(|name| name.contains("qmail") && name.ends_with(".service"))
        {
            return Self::ByHand(format!("systemctl start {unit}"));
        }
        let children = sender.children();
        let delivery =
            children.iter().filter(|child| child.is_roots()).find_map(|child| match child.name().as_str() {
                "qmail-lspawn" => child.arguments().into_iter().nth(1),
                _ => child.variable(layout::DEFAULT_DELIVERY_VARIABLE),
            });
        let Some(delivery) = delivery else {
            return Self::ByHand(format!("{} &", quoted(std::path::absolute("rc").unwrap_or_default())));
        };
        let logger = children.iter().find(|child| child.uid() == Some(accounts.qmaill.uid));
        let arguments: Vec<_> =
            iter::once(delivery).chain(logger.into_iter().flat_map(|child| child.arguments())).collect();
        // qmail's writes its log to descriptor 0.
        let is_ours = files::is_same_file(sender.path("exe"), layout::in_bin("queue-manager"));
        let log = logger.map_or_else(|| sender.output(is_ours.into()), |logger| logger.output(1));
        let Some(log) = log.or(logger.map(|_| "/dev/null".into())) else {
            return Self::ByHand(format!("{} | YOUR-LOGGER &", command_line(&arguments)));
        };
        let mut environment = sender.environment();
        environment.retain(|(name, _)| !name.as_encoded_bytes().starts_with(b"NEXTMAIL_"));
        Self::Command { arguments, environment, log }
    }

    /// Lets running deliveries finish, however long they take.
    pub fn stop(&self, accounts: &Accounts) -> Result<Stopped> {
        let (mut told, mut locks) = (Vec::new(), Vec::new());
        let take_down = |service: &Path| _ = open_control(service).and_then(|mut pipe| pipe.write_all(b"d"));
        if let Self::Service(service) = self {
            take_down(service);
        }
        processes::wait_for(|| {
            let (senders, supervisors) = (senders(accounts), supervisors());
            let standalone: Vec<_> = supervisors.iter().copied().filter(is_standalone).collect();
            for &process in if standalone.is_empty() { &senders } else { &standalone } {
                if !told.contains(&process) {
                    service_of(process).inspect(|service| take_down(service));
                    let _ = kill(Pid::from_raw(process.0), Signal::SIGTERM);
                    told.push(process);
                }
            }
            let running = [senders, supervisors].concat();
            if !running.is_empty() {
                return Ok(Some(format!(
                    "running deliveries to finish (pid {})",
                    processes::numbers(&running)
                )));
            }
            // supervise is deaf for a second after a start, and a late order would stop the successor.
            if let Self::Service(service) = self
                && is_wanted_up(service)
            {
                return Ok(Some(format!("the service {} to go down", service.display())));
            }
            locks.clear();
            for path in [SEND_MUTEX, layout::SUPERVISOR_LOCK] {
                let lock = files::if_present(open_without_following(Path::new(path))).context(path)?;
                if lock.as_ref().is_some_and(|lock| lock.try_lock().is_err()) {
                    return Ok(Some(format!("whatever has locked {path}")));
                }
                locks.extend(lock);
            }
            Ok(None)
        })?;
        Ok(Stopped { _locks: locks })
    }

    /// Returns what to tell the admin, if it is left to them.
    pub fn start(&self, accounts: &Accounts) -> Result<Option<String>> {
        match self {
            Self::Service(service) => {
                open_control(service).and_then(|mut pipe| pipe.write_all(b"u")).with_context(|| {
                    format!("nothing supervises {}; start it, and run this again", service.display())
                })?
            }
            _ if !senders(accounts).is_empty() => {}
            Self::Command { arguments, environment, log } => {
                let opened = File::options().append(true).custom_flags(OFlag::O_NOFOLLOW.bits()).open(log);
                let log =
                    files::if_present(opened).with_context(|| format!("cannot open {}", log.display()))?;
                let log = log.map_or_else(|| File::options().write(true).open("/dev/null"), Ok)?;
                let mut command = Command::new(std::path::absolute(layout::in_bin("qmail-start"))?);
                command.args(arguments).env_clear().envs(environment.iter().cloned()).process_group(0);
                command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
                command.spawn().context("cannot run bin/qmail-start")?;
            }
            Self::ByHand(command) => {
                return Ok(Some(format!("Nothing is delivering. Mail waits until you run: {command}")));
            }
        }
        let start = Instant::now();
        while senders(accounts).is_empty() {
            ensure!(
                start.elapsed() < START_WAIT,
                "qmail-send has not started; see its log, and run this again"
            );
            thread::sleep(Duration::from_millis(50));
        }
        Ok(None)
    }

    /// qmail cannot be started by a command that is about to be removed.
    pub fn for_qmail(self) -> Self {
        let is_nextmail = match &self {
            Self::Service(service) => Script::read(&service.join("run")).mentions("nextmail"),
            Self::Command { .. } => false,
            Self::ByHand(command) => command.starts_with("nextmail "),
        };
        if is_nextmail { Self::ByHand("whatever started qmail before adoption".into()) } else { self }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(service) => write!(f, "bring the service {} up again", service.display()),
            Self::Command { arguments, .. } => {
                write!(f, "start it as it was started: {}", command_line(arguments))
            }
            Self::ByHand(command) => write!(f, "leave you to start it: {command}"),
        }
    }
}
