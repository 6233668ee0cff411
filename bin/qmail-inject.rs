//! qmail-inject: complete a local user's message and its addresses, and queue it.
//! Runs as: its caller.
//! Reads:   the message on descriptor 0; control/defaulthost, defaultdomain, plusdomain, idhost and me.
//! Exits:   0 on disk; 100 bad usage, a bad header, no recipients or a refusal; 111 try again.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-inject", nextmail_inject::qmail_inject::run)
}
