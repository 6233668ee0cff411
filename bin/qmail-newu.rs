//! qmail-newu: compile users/assign into users/cdb, all at once and durably.
//! Runs as: its caller, who must be able to write in users/.
//! Exits:   0; 111 with the old table kept, naming the line at fault.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-newu", nextmail_site_tools::newu::run)
}
