//! qmail-tcpto: list the addresses that have timed out for the running remote-send.
//! Runs as: its caller, who must be root or qmails.
//! Exits:   0, also if nothing is running; 111 if it cannot ask.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-tcpto", nextmail_remote_send::timeouts::list)
}
