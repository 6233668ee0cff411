//! qmail-showctl: describe the installation, and the value in force of each control file.
//! Runs as: its caller.
//! Writes:  prose on standard output. The lines `qmail home directory:`, `user ids:` and
//!          `group ids:` are as qmail's, for the installers that parse them.
//! Exits:   0 done, even if a control file is broken; 111 no installation.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-showctl", nextmail_admin::showctl::run)
}
