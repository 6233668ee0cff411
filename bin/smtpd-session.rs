//! smtpd-session SERVICE [argument...]: the body of qmail-smtpd, qmail-qmqpd and qmail-qmtpd.
//! Runs as: its caller, unconfined. Trusts its environment, and nothing that the client sends.
//! Reads:   the client on descriptor 0, and control/. Answers on descriptor 1.
//! Runs:    the QMAILQUEUE and checkpassword programs of the site.
//! Exits:   as the program that it stands for; 100 on bad usage.

fn main() -> std::process::ExitCode {
    nextmail_smtpd::one_shot::run().into()
}
