//! runner: run the programs in .qmail files, one at a time, under a time limit.
//! Runs as: the owner of the mailbox, unconfined, so that set-id programs and the network work.
//! Reads:   commands from one local-deliver, each with a private copy of the message.
//! Exits:   0 when idle; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("runner", nextmail_local_deliver::runner::run)
}
