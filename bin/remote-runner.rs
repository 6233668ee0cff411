//! remote-runner: run the site's QMAILREMOTE for each remote recipient, under a time limit.
//! Runs as: qmailr, unconfined, in place of remote-send.
//! Reads:   jobs from queue-manager. Each program gets a private copy of the message.
//! Exits:   0 after TERM, once running deliveries have finished; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("remote-runner", nextmail_remote_send::runner::run)
}
