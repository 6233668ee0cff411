//! Old run scripts allow a server a few megabytes of address space, in which `smtpd-session` could
//! not even be loaded. This is small enough to start there, and must stay so.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

nextmail_system::allow_more_memory_at_load!();

/// Becomes the `smtpd-session` beside this program, for `service`. If it cannot, it tells the client
/// `farewell` and gives `code`.
pub fn launch(service: &str, farewell: &str, code: u8) -> ExitCode {
    let mut arguments = env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = env::current_exe().unwrap_or_else(|_| PathBuf::from(&name)).with_file_name("smtpd-session");
    let error = Command::new(&program).arg0(name).arg(service).args(arguments).exec();
    // First, since standard error may be the client's socket too.
    let _ = io::stdout().write_all(farewell.as_bytes());
    let _ = writeln!(io::stderr(), "qmail-{service}d: fatal: cannot run {}: {error}", program.display());
    code.into()
}
