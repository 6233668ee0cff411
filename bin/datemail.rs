//! datemail: sendmail, with a Date field in local time put on top of the message.
//! Runs as: its caller.
//! Reads:   the message on descriptor 0, and TZ.
//! Exits:   as sendmail does.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("datemail", nextmail_inject::sendmail::run_as_datemail)
}
