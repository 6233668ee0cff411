//! qmail-getpw: say which system account, or else alias, takes the mail for a local part.
//! Runs as: its caller. Opens neither users/cdb nor the directory.
//! Prints:  user, UID, GID, home, dash and extension, each ended by NUL.
//! Exits:   0; 100 bad usage; 111 if that cannot be told now.

fn main() -> std::process::ExitCode {
    nextmail_oneshot::main("qmail-getpw", nextmail_site_tools::getpw::run)
}
