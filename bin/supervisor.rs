//! supervisor: bind the sockets, start each program as its own user, and restart it when it dies.
//! Runs as: root, in the root of the installation. Reads no mail and no network input.
//! Reads:   control/ids, control/listen, TLS keys; requests for workers from directoryd.
//! Signals: HUP reloads; ALRM makes all mail due; TERM or INT drains and exits.
//! Exits:   0 after a drain; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("supervisor", nextmail_supervisor::run)
}
