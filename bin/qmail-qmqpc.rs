//! qmail-qmqpc: hand one message to the first of control/qmqpservers that connects.
//! Runs as: its caller.
//! Reads:   the message on descriptor 0, and then the envelope on descriptor 1.
//! Exits:   0 accepted; 11 address too long and 31 refused (permanent); 53 write failed, 54 cancelled,
//!          55 and 61 broken installation, 71 deferred, 72 to 74 network trouble, 91 bad envelope.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-qmqpc", nextmail_qmqp::client::run)
}
