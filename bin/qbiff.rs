//! qbiff: announce the message on descriptor 0 on those terminals of USER that ask for it.
//! Runs as: its caller, from a .qmail line.
//! Exits:   0, always.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qbiff", nextmail_delivery_tools::qbiff::run)
}
