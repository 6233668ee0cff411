//! What the qmail-named programs share. They run once, as their caller, and are not confined.

pub mod envelope;
pub mod queue_exit;

mod enqueue;
mod limited;
mod queue_program;
mod site_programs;
mod spool;

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nextmail_control::{Control, Faults, Settings, layout};
use nextmail_ipc::submit::NotQueued;

pub use enqueue::Enqueue;
pub use site_programs::{QUEUE_VARIABLE, REMOTE_VARIABLE, SitePrograms};
pub use spool::Spool;

/// Why a program stops, and the exit status that tells its caller what to do about it.
#[derive(Debug)]
pub struct Failure {
    pub code: u8,
    pub text: String,
}

impl Failure {
    /// Also for bad usage.
    pub fn permanent(text: impl Display) -> Self {
        Self { code: 100, text: text.to_string() }
    }

    pub fn temporary(text: impl Display) -> Self {
        Self { code: 111, text: text.to_string() }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::temporary(error)
    }
}

impl From<Faults> for Failure {
    fn from(faults: Faults) -> Self {
        Self::temporary(faults)
    }
}

impl From<lexopt::Error> for Failure {
    fn from(error: lexopt::Error) -> Self {
        Self::permanent(error)
    }
}

impl From<NotQueued> for Failure {
    fn from(refusal: NotQueued) -> Self {
        let failure = if refusal.is_permanent() { Self::permanent } else { Self::temporary };
        failure(format!("{refusal} (#{})", refusal.status()))
    }
}

/// Runs a program's body, which gives its exit status. Its standard output may be a protocol or a
/// message, so failures and warnings go to standard error.
pub fn main(name: &'static str, body: impl FnOnce() -> Result<u8, Failure>) -> ExitCode {
    nextmail_system::log::name_program(name);
    nextmail_system::log::use_standard_error();
    ExitCode::from(body().unwrap_or_else(|Failure { code, text }| {
        text.lines().for_each(|line| _ = writeln!(std::io::stderr(), "{name}: fatal: {line}"));
        code
    }))
}

/// The arguments, for reading as getopt does: `-f=x` gives `-f` the value `=x`. Options end at the
/// first operand, so take the rest from there with `raw_args`.
pub fn options() -> lexopt::Parser {
    let mut parser = lexopt::Parser::from_env();
    parser.set_short_equals(false);
    parser
}

/// The installation: `NEXTMAIL_ROOT`, else the one that this program is in.
pub fn root() -> PathBuf {
    let named = std::env::var_os(layout::ROOT_VARIABLE).filter(|root| !root.is_empty());
    named.and_then(|root| std::path::absolute(root).ok()).unwrap_or_else(own_root)
}

/// The directory above this program's, if that is an installation; else the usual one.
pub fn own_root() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let above = program.ancestors().nth(2).filter(|root| root.join(layout::CONTROL).is_dir());
    above
        .filter(|root| program.starts_with(root.join(layout::BIN)))
        .unwrap_or(Path::new(layout::DEFAULT_ROOT))
        .into()
}

/// For a program that must stay in its caller's directory.
pub fn load<T: Settings>(root: &Path) -> Result<T, Faults> {
    Control::at(&root.join(layout::CONTROL)).load()
}

/// Makes the installation the working directory, as it is for the daemons, and returns it.
pub fn enter_root() -> Result<PathBuf, Failure> {
    let root = root();
    std::env::set_current_dir(&root)
        .map_err(|error| Failure::temporary(format_args!("cannot enter {}: {error}", root.display())))?;
    Ok(root)
}
