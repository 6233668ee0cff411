//! qmail-start [DEFAULTDELIVERY [LOGGER ARGUMENT...]]: start delivering, with no ports open.
//! Runs as: root, until it has started the supervisor; then, in the same process, as qmail-send.
//! Exits:   as queue-manager does; 111 if it cannot start or one is already running.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("qmail-start", nextmail_supervisor::start::run)
}
