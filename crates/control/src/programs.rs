//! What is in `bin/`.

pub const SET_ID: &str = "qmail-queue";

/// Where a user cannot read a program, the kernel lets no one trace it, even as it starts.
#[rustfmt::skip]
const DAEMONS: &[&str] = &[
    "directoryd", "local-deliver", "queue-manager", "queue-runner", "queue-submit", "remote-runner",
    "remote-send", "runner", "smtpd", "supervisor",
];

#[rustfmt::skip]
const COMMANDS: &[&str] = &[
    "bouncesaying", "condredirect", "datemail", "except", "forward", "maildir2mbox", "maildirmake",
    "mailsubj", "nextmail", "predate", "preline", "qbiff", "qmail-getpw", "qmail-inject", "qmail-local",
    "qmail-newmrh", "qmail-newu", "qmail-pw2u", "qmail-qmqpc", "qmail-qmqpd", "qmail-qmtpd", "qmail-qread",
    "qmail-qstat", "qmail-remote", "qmail-showctl", "qmail-smtpd", "qmail-start", "qmail-tcpok",
    "qmail-tcpto", "qreceipt", "sendmail", "smtpd-session", "splogger", "tcp-env",
];

/// Other names, each with the program that it stands for. qmail's inner programs lead to their successors.
pub const LINKS: [(&str, &str); 6] = [
    ("mailq", "sendmail"),
    ("newaliases", "sendmail"),
    ("qmail-clean", "queue-submit"),
    ("qmail-lspawn", "local-deliver"),
    ("qmail-rspawn", "remote-send"),
    ("qmail-send", "queue-manager"),
];

/// Each with its mode. [`SET_ID`] belongs to qmailq, and the others to root.
pub fn all() -> impl Iterator<Item = (&'static str, u32)> {
    let with_mode = |names: &'static [&str], mode| names.iter().map(move |&name| (name, mode));
    with_mode(DAEMONS, 0o711).chain(with_mode(COMMANDS, 0o755)).chain([(SET_ID, 0o6711)])
}
