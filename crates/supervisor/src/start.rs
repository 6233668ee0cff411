//! `qmail-start`: starts a supervisor that opens no ports, and then becomes `queue-manager` under
//! the name `qmail-send`. So whatever ran it keeps signalling the same process, as with qmail.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use nextmail_control::{Accounts, Settings, layout};
use nextmail_ipc::{Link, inherited};
use nextmail_oneshot::SitePrograms;
use nextmail_system::memory_limits::SiteLimits;
use nextmail_system::signals::{Signal, Signals};
use nextmail_system::{descriptors, process};

/// Tells the supervisor that its standard input leads to `qmail-start`.
pub(crate) const OPTION: &str = "--for-qmail-start";

/// Once `qmail-send` has gone, nobody can record a delivery, so a slow one is not waited for:
/// it would only hold up the next start.
const LONGEST_STOP: Duration = Duration::from_secs(3);

pub fn run() -> anyhow::Result<()> {
    become_manager().map(|never| match never {})
}

fn become_manager() -> anyhow::Result<Infallible> {
    Signals::block(&[Signal::SIGHUP, Signal::SIGALRM])?;
    process::allow_more_memory()?;
    descriptors::hide_inherited()?;
    let root = nextmail_oneshot::enter_root().map_err(|failure| anyhow::anyhow!(failure.text))?;
    let mut arguments = std::env::args_os().skip(1);
    let default_delivery = arguments.next().unwrap_or("./Mailbox".into());
    let accounts = Accounts::load()?;
    crate::check_may_start(&accounts)?;
    if let Some(logger) = arguments.next() {
        start_logger(&accounts, &logger, arguments)
            .with_context(|| format!("cannot run {}", logger.display()))?;
    }
    // Held until the exec, so that a second start fails at once while this one waits.
    let progress = File::open(Path::new(layout::QUEUE).join("progress")).context("cannot open the queue")?;
    ensure!(progress.try_lock().is_ok(), "qmail-send is already running");
    let limits = SiteLimits::lift()?;

    let (near, far) = UnixStream::pair()?;
    let mut supervisor = Command::new(layout::in_bin("supervisor"));
    supervisor.arg(OPTION).stdin(OwnedFd::from(far)).process_group(0);
    supervisor.env(layout::ROOT_VARIABLE, root).env(layout::DEFAULT_DELIVERY_VARIABLE, default_delivery);
    supervisor.env(SiteLimits::VARIABLE, limits.to_string());
    supervisor.spawn().context("cannot run bin/supervisor")?;
    drop(supervisor);
    let mut link = Link::new(near);
    let listener = link.receive_with::<()>().ok().and_then(|((), listener)| listener);
    let listener = listener.context("the supervisor did not start")?;

    let mut manager = Command::new(layout::in_bin("qmail-send"));
    manager.arg0("qmail-send").envs(SitePrograms::load()?.variables());
    let passed = [(inherited::LISTENER, listener.as_fd()), (inherited::PARENT, link.stream().as_fd())];
    Err(process::exec(&mut manager, accounts.qmails, &passed)).context("cannot run bin/qmail-send")
}

/// The supervisor's side: gives `qmail-start` the manager's socket, and calls `stop` once it has exited.
pub(crate) fn hand_over(listener: UnixListener, stop: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut link = Link::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    link.send_with(&(), listener.as_fd())?;
    std::thread::spawn(move || {
        let _ = io::copy(&mut link.stream(), &mut io::sink());
        stop();
        std::thread::sleep(LONGEST_STOP);
        // Our programs die with us.
        std::process::exit(0);
    });
    Ok(())
}

/// Our standard output, which every program inherits, then leads to it.
fn start_logger(
    accounts: &Accounts,
    logger: &OsString,
    arguments: impl Iterator<Item = OsString>,
) -> io::Result<()> {
    let (lines, output) = io::pipe()?;
    let mut command = Command::new(logger);
    command.args(arguments).stdin(lines).current_dir("/").process_group(0);
    if accounts.separated {
        command.uid(accounts.qmaill.uid).gid(accounts.qmaill.gid);
    }
    process::spawn_with_descriptor(command, output.as_fd(), &[])?;
    Ok(nix::unistd::dup2_stdout(output)?)
}
