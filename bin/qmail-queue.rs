//! qmail-queue: store one message durably, or leave nothing to deliver.
//! Runs as: its caller; set-id to qmailq only to write the queue while NextMail is stopped.
//!          Trusts no variable, descriptor, umask or limit of its caller.
//! Reads:   the message on descriptor 0, and then the envelope on descriptor 1.
//! Exits:   0 on disk; 11 address too long and 31 refused (permanent); 53 write failed,
//!          54 cancelled, 55, 61 and 62 broken installation, 91 bad envelope (temporary).

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-queue", nextmail_queue_submit::one_shot::run)
}
