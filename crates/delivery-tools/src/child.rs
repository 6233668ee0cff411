//! Running the program that a helper's arguments name.

use std::ffi::{OsStr, OsString};
use std::io;
use std::process::{Child, Command, Stdio};

use nextmail_oneshot::Failure;
use nextmail_system::log;
use nix::errno::Errno;

/// The failure is permanent if there is no such program to run.
pub fn start(program: &OsStr, arguments: &[OsString], input: fn() -> Stdio) -> Result<Child, Failure> {
    let errno = |error: &io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(0));
    let started = match Command::new(program).args(arguments).stdin(input()).spawn() {
        // A script with no #! line goes to the shell, as with execvp.
        Err(error) if errno(&error) == Errno::ENOEXEC => Command::new("/bin/sh")
            .args(["-c", r#"exec "$0" "$@""#])
            .arg(program)
            .args(arguments)
            .stdin(input())
            .spawn(),
        started => started,
    };
    started.map_err(|error| {
        let text = format!("cannot run {}: {error}", program.display());
        match errno(&error) {
            Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP | Errno::ENAMETOOLONG => {
                Failure::permanent(text)
            }
            _ => Failure::temporary(text),
        }
    })
}

pub fn wait(mut child: Child, program: &OsStr) -> Result<u8, Failure> {
    let code = child.wait()?.code().and_then(|code| code.try_into().ok());
    code.ok_or_else(|| Failure::temporary(format_args!("{} was killed by a signal", program.display())))
}

/// Runs a program as a question about the message. As in qmail, one that does not exist says no.
pub fn says_yes(program: &OsStr, arguments: &[OsString]) -> Result<bool, Failure> {
    match start(program, arguments, Stdio::inherit).and_then(|child| wait(child, program)) {
        Ok(111) => Err(Failure::temporary(format_args!("{} has failed for now", program.display()))),
        Err(Failure { code: 100, text }) => {
            log::warning(text);
            Ok(false)
        }
        ended => Ok(ended? == 0),
    }
}
