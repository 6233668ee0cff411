//! qmail-remote HOST SENDER RECIPIENT...: make one attempt to send a message over SMTP.
//! Runs as: its caller. Trusts nothing that a server or the DNS sends, and ignores QMAILREMOTE.
//! Reads:   the message on descriptor 0, a file or a pipe; the control files of remote-send.
//! Exits:   always 0. It prints r, h or s for each recipient, then K, D or Z for the message.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-remote", nextmail_remote_send::one_shot::run)
}
