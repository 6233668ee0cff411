//! qmail-newmrh: compile control/morercpthosts into morercpthosts.cdb, all at once and durably.
//! Runs as: its caller, who must be able to write in control/.
//! Exits:   0, with a warning for each line that is no domain; 111 with the old table kept.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-newmrh", nextmail_site_tools::newmrh::run)
}
