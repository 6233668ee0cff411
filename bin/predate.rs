//! predate: run a program on a message, with a Date field in local time put on top.
//! Runs as: its caller.
//! Reads:   the message on descriptor 0, and TZ.
//! Exits:   as the program does; 100 bad usage; 111 it could not be run, or was killed.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("predate", nextmail_inject::predate::run)
}
