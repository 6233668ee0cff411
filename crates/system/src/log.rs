//! Log lines on standard output, without timestamps: the site's logger adds those.

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

static USES_STANDARD_ERROR: AtomicBool = AtomicBool::new(false);
static IS_SILENT: AtomicBool = AtomicBool::new(false);
static PROGRAM: OnceLock<&str> = OnceLock::new();

/// For a program whose standard output is a protocol or a message.
pub fn use_standard_error() {
    USES_STANDARD_ERROR.store(true, Ordering::Relaxed);
}

/// For a program whose standard error is part of a protocol too.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

pub fn name_program(name: &'static str) {
    let _ = PROGRAM.set(name);
}

/// Writes whole lines, no more at once than a pipe keeps apart from those of other programs.
pub fn lines(text: &str) {
    if IS_SILENT.load(Ordering::Relaxed) {
        return;
    }
    let (output, errors) = (io::stdout(), io::stderr());
    let log = if USES_STANDARD_ERROR.load(Ordering::Relaxed) { errors.as_fd() } else { output.as_fd() };
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let most = rest.get(..libc::PIPE_BUF).and_then(|most| most.iter().rposition(|&byte| byte == b'\n'));
        match nix::unistd::write(log, &rest[..most.map_or(rest.len(), |end| end + 1)]) {
            Ok(written) => rest = &rest[written..],
            Err(nix::errno::Errno::EINTR) => {}
            // Mail matters more than its log.
            Err(_) => return,
        }
    }
}

pub fn note(text: impl Display) {
    prefixed("", text);
}

pub fn warning(text: impl Display) {
    prefixed("warning: ", text);
}

pub fn alert(text: impl Display) {
    prefixed("alert: ", text);
}

/// Ends the program with qmail's "try again later".
pub fn fatal(text: impl Display) -> ! {
    alert(text);
    std::process::exit(111)
}

fn prefixed(level: &str, text: impl Display) {
    let program = PROGRAM.get().unwrap_or(&"nextmail");
    lines(&text.to_string().lines().map(|line| format!("{level}{program}: {line}\n")).collect::<String>());
}
