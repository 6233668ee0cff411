//! qmail-local: deliver one message as a user's .qmail file directs, or with -n only say how.
//! Runs as: its caller, root included. So do the programs that it starts.
//! Reads:   the message on descriptor 0, which must be seekable; control/maildirquota and timeoutlocal.
//! Exits:   0 delivered, durably; 100 bounce, or bad usage; 111 try again later.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-local", nextmail_delivery_tools::local::run)
}
