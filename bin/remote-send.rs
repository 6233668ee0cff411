//! remote-send: find the next hop and hand it a message over SMTP.
//! Runs as: qmailr. Trusts nothing that a server or the DNS sends.
//! Reads:   control/ and the files of the resolver. Cannot open the queue, a mailbox or a key.
//! Exits:   0 after TERM, once running deliveries have finished; 111 if it cannot start.

fn main() -> std::process::ExitCode {
    nextmail_system::process::daemon("remote-send", nextmail_remote_send::run)
}
