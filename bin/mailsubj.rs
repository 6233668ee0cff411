//! mailsubj: mail a body, with the subject and recipients on the command line.
//! Runs as: its caller.
//! Reads:   the body on descriptor 0, and what qmail-inject reads.
//! Exits:   as qmail-inject does.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("mailsubj", nextmail_inject::mailsubj::run)
}
