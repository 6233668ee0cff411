//! qmail-qstat: count the messages in the queue, in qmail's words.
//! Runs as: the queue's reader, which root becomes first. Needs no daemon.
//! Exits:   0; 111 if the queue cannot be read.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-qstat", nextmail_site_tools::qstat::run)
}
