//! qmail-pw2u: turn a passwd file into a users/assign file.
//! Runs as: its caller.
//! Reads:   descriptor 0, and include, exclude, mailnames, subusers and append in users/.
//! Exits:   0; 100 bad usage; 111 with nothing printed.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-pw2u", nextmail_site_tools::pw2u::run)
}
