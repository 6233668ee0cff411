//! directoryd: say where an address leads, and connect callers to the worker of its owner.
//! Runs as: qmailp. Allows each kind of request to one UID.
//! Reads:   control/, users/cdb, system accounts.   Writes: only under directory/. Cannot open mail.
//! Exits:   0 after TERM; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("directoryd", nextmail_directoryd::run)
}
