//! preline: pipe UFLINE, RPLINE, DTLINE and the message on descriptor 0 to a program.
//! Runs as: its caller, from a .qmail line.
//! Exits:   as the program does; 100 bad usage or no such program; 111 it was killed, or a read failed.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("preline", nextmail_delivery_tools::preline::run)
}
