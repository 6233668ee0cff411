//! bouncesaying: bounce a message with a text, always or if a program exits 0.
//! Runs as: its caller, from a .qmail line.
//! Exits:   100 bounce; 0 the program said no; 111 it exited 111 or was killed.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("bouncesaying", nextmail_delivery_tools::bouncesaying::run)
}
