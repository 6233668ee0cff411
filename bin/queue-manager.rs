//! queue-manager: route, schedule, retry and bounce the mail in the queue.
//! Runs as: qmails, with no network.
//! Reads:   queue/.   Writes: only queue/progress/, and the log. Cannot open a mailbox.
//! Signals: HUP rereads the routing files; ALRM makes all mail due; TERM drains.
//! Exits:   0 after a drain; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("queue-manager", nextmail_queue_manager::run)
}
