//! smtpd: take mail over SMTP, QMQP and QMTP, and accept it only when queue-submit has it on disk.
//! Runs as: qmaild. Trusts nothing that a client sends.
//! Reads:   control/. Cannot open any other file, dial out or start a program.
//! Exits:   0 after TERM, once messages on their way have finished; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("smtpd", nextmail_smtpd::run)
}
