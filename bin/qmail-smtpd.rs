//! qmail-smtpd [[hostname] checkprog subprog...]: hold one SMTP session on descriptors 0 and 1.
//! Runs as: its caller. It lifts the soft limit on memory, and becomes smtpd-session.
//! Exits:   0 after QUIT, else 1.

fn main() -> std::process::ExitCode {
    nextmail_launcher::launch("smtp", "421 4.3.0 The server cannot start; try again later\r\n", 1)
}
