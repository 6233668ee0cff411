//! splogger: send each line of descriptor 0 to syslog, after a time stamp.
//! Runs as: its caller.
//! Exits:   0 at the end of its input; 111 if that cannot be read.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("splogger", nextmail_site_tools::splogger::run)
}
