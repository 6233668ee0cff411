//! tcp-env: describe the TCP connection on descriptor 0 in variables, and become a program.
//! Runs as: its caller, usually inetd. Asks the system's resolver and the client's ident server.
//! Exits:   as the program does; 111 if it cannot start it.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("tcp-env", nextmail_site_tools::tcp_env::run)
}
