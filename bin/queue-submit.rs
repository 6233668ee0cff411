//! queue-submit: store each message durably, or leave nothing to deliver.
//! Runs as: qmailq, with no network. Believes nothing from a caller but its UID.
//! Writes:  only under queue/. Cannot open any other file or start a program.
//! Exits:   0 after TERM; 111 if it cannot start or a sync fails, and recovers when restarted.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("queue-submit", nextmail_queue_submit::run)
}
