//! maildir2mbox: move the mail in MAILDIR to the end of the mbox MAIL, by way of MAILTMP.
//! Runs as: its caller. Removes no message until the mbox is on disk.
//! Exits:   0; 111 with the mail still in the Maildir.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("maildir2mbox", nextmail_delivery_tools::maildir2mbox::run)
}
