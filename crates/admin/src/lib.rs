//! The `nextmail` command. As root, it becomes the owner of each store before it opens it.

pub mod showctl;

mod adopt;
mod check;
mod demo;
mod domain;
mod init;
mod keys;
mod names;
mod owners;
mod queue;
mod readers;
mod site;
mod user;

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use nextmail_control::layout;
use nextmail_system::Ids;
use nix::sys::stat::{Mode, umask};

use site::Site;

/// Sets up, runs and looks after a NextMail installation.
#[derive(Parser)]
#[command(name = "nextmail", version)]
struct Arguments {
    /// The installation's directory
    #[arg(long, global = true, value_name = "DIR", env = layout::ROOT_VARIABLE, default_value = layout::DEFAULT_ROOT)]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fill an empty or missing directory with a new installation
    Init(init::Options),
    /// Take over a qmail site in place, with its programs, services and queue
    Adopt(adopt::Options),
    /// Run the mail system in the foreground; SIGHUP reloads and SIGTERM drains
    Run,
    /// Look for faults in the configuration; exits 1 if there are any
    Check,
    /// Add, change and list accounts
    #[command(subcommand)]
    User(user::Command),
    /// Add and list domains
    #[command(subcommand)]
    Domain(domain::Command),
    /// See and steer waiting mail
    #[command(subcommand)]
    Queue(queue::Command),
    /// Send a message through a throwaway installation, and show it delivered
    Demo(demo::Options),
}

pub fn main() -> ExitCode {
    let Arguments { root, command } = Arguments::parse();
    umask(Mode::from_bits_truncate(0o077));
    let enter = || Site::enter(&root);
    let result = match command {
        Command::Init(options) => init::run(&root, &options).map(|()| init::print_next_steps(&options)),
        Command::Adopt(options) => adopt::run(&root, &options),
        Command::Run => enter().and_then(|site| run(&site)),
        Command::Check => check::run(&root),
        Command::User(command) => enter().and_then(|site| command.run(&site)),
        Command::Domain(command) => enter().and_then(|site| command.run(&site)),
        Command::Queue(command) => enter().and_then(|site| command.run(&site)),
        Command::Demo(options) => demo::run(&options),
    };
    match result {
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) => {}
        Err(error) => {
            format!("{error:#}").lines().for_each(|line| eprintln!("nextmail: {line}"));
            return ExitCode::FAILURE;
        }
        Ok(()) => {}
    }
    ExitCode::SUCCESS
}

/// The environment reaches every `.qmail` program, so the admin's own stays behind.
fn run(site: &Site) -> Result<()> {
    if site.accounts.separated == Ids::current().is_root() {
        check::daemons_can_start(&site.accounts)?;
    }
    let supervisor = layout::in_bin("supervisor");
    let kept = std::env::vars_os()
        .filter(|(name, _)| ["TZ", "LANG", "QMAILQUEUE", "QMAILREMOTE"].iter().any(|kept| name == kept));
    let mut path = site.root.join(layout::BIN).into_os_string();
    path.push(":/usr/local/bin:/usr/bin:/bin");
    let mut command = std::process::Command::new(&supervisor);
    command.env_clear().envs(kept).env("PATH", path).env(layout::ROOT_VARIABLE, &site.root);
    Err(command.exec()).with_context(|| format!("cannot run {}", site.root.join(supervisor).display()))
}
