//! condredirect: forward the message on descriptor 0 from SENDER, if a program exits 0.
//! Runs as: its caller, from a .qmail line.
//! Exits:   99 forwarded; 0 the program said no; 100 refused, or bad usage; 111 try again later.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("condredirect", nextmail_delivery_tools::condredirect::run)
}
