//! except: turn round the answer of a program.
//! Runs as: its caller, from a .qmail line.
//! Exits:   100 if it exits 0; 111 if it exits 111 or is killed; otherwise 0.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("except", nextmail_delivery_tools::except::run)
}
