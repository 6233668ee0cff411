//! sendmail: qmail-inject with the options that other programs expect. With -bs it becomes qmail-smtpd;
//!           with -bp, or under the name mailq, qmail-qread. Under the name newaliases it fails.
//! Runs as: its caller.
//! Reads:   the message on descriptor 0, to its end: a lone dot is text.
//! Exits:   0 on disk; 100 bad usage, a bad header, no recipients or a refusal; 111 try again.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("sendmail", nextmail_inject::sendmail::run)
}
