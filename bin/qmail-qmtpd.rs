//! qmail-qmtpd: take mail over QMTP from one client, on descriptors 0 and 1.
//! Runs as: its caller. It lifts the soft limit on memory, and becomes smtpd-session.
//! Exits:   0 when the client is done; 100 on a protocol error; 111 on trouble, or after an hour.

fn main() -> std::process::ExitCode {
    nextmail_launcher::launch("qmtp", "", 111)
}
