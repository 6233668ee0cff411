//! forward: queue the message on descriptor 0, after DTLINE, from NEWSENDER to each argument.
//! Runs as: its caller, from a .qmail line.
//! Exits:   0 queued; 100 refused, or bad usage; 111 try again later.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("forward", nextmail_delivery_tools::forward::run)
}
