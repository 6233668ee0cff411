//! maildirmake: make a private Maildir, durably.
//! Runs as: its caller.
//! Exits:   0; 100 bad usage; 111 if it exists or cannot be made.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("maildirmake", nextmail_delivery_tools::maildirmake::run)
}
