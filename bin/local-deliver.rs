//! local-deliver: follow .qmail files and write to the Maildirs and mboxes of one owner.
//! Runs as: that owner, never root, with no network. Acts only on what directoryd has signed.
//! Reads:   messages as a stream, never a queue file. Has programs run by a runner.
//! Exits:   0 when idle or after TERM; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("local-deliver", nextmail_local_deliver::worker::run)
}
