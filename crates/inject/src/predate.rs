//! `predate`: a Date field in local time, in front of another program's input.

use std::io::{self, Read};
use std::process::{Command, Stdio};

use jiff::ZonedDateTime;
use nextmail_oneshot::Failure;

pub fn run() -> Result<u8, Failure> {
    let mut words = std::env::args_os().skip(1);
    let program = words.next().ok_or(Failure::permanent("usage: predate program [argument...]"))?;
    let failure = |what: &str| Failure::temporary(format!("{}: {what}", program.display()));
    let started = Command::new(&program).args(words).stdin(Stdio::piped()).spawn();
    let mut child = started.map_err(|error| failure(&format!("cannot run it: {error}")))?;

    let date = local_date_field();
    let copied =
        child.stdin.as_mut().map(|pipe| io::copy(&mut date.as_bytes().chain(io::stdin().lock()), pipe));
    if let Some(Err(error)) = copied
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        // It must not see the end of its input, or it would take half a message for the whole.
        child.kill()?;
        child.wait()?;
        return Err(failure(&format!("cannot pass it the message: {error}")));
    }
    child.wait()?.code().map(|code| code as u8).ok_or_else(|| failure("it was killed by a signal"))
}

pub(crate) fn local_date_field() -> String {
    ZonedDateTime::now().strftime("Date: %-d %b %Y %H:%M:%S %z\n").to_string()
}
