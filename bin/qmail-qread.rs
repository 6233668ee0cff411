//! qmail-qread: list the queue's messages and their recipients, in qmail's format.
//! Runs as: the queue's reader, which root becomes first. Needs no daemon.
//! Exits:   0, even if a message is damaged; 111 if the queue cannot be read.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-qread", nextmail_site_tools::qread::run)
}
