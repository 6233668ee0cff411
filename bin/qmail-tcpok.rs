//! qmail-tcpok: make the running remote-send forget which addresses have timed out.
//! Runs as: its caller, who must be root or qmails.
//! Exits:   0, also if nothing is running; 111 if it cannot ask.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-tcpok", nextmail_remote_send::timeouts::clear)
}
