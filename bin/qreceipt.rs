//! qreceipt: tell SENDER of a delivery, if the message on descriptor 0 asks that for an address.
//! Runs as: its caller, from a .qmail line.
//! Exits:   0, whether or not it asks; 100 refused, or bad usage; 111 try again later.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qreceipt", nextmail_delivery_tools::qreceipt::run)
}
