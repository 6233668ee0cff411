//! qmail-local, and the helpers that .qmail files call.

pub mod bouncesaying;
pub mod condredirect;
pub mod except;
pub mod forward;
pub mod local;
pub mod maildir2mbox;
pub mod maildirmake;
pub mod preline;
pub mod qbiff;
pub mod qreceipt;

mod child;
mod header;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsFd;

use nextmail_oneshot::Failure;
use nix::sys::stat::{Mode, umask};

fn arguments() -> Vec<OsString> {
    std::env::args_os().skip(1).collect()
}

/// One of those that a `.qmail` program is given.
fn variable(name: &str) -> Result<Vec<u8>, Failure> {
    let unset = || Failure::permanent(format_args!("{name} is not set; run this from a .qmail file"));
    std::env::var_os(name).map(OsString::into_encoded_bytes).ok_or_else(unset)
}

/// Descriptor 0, as a file that can be rewound.
fn message_file() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

fn message() -> io::Result<BufReader<File>> {
    Ok(BufReader::with_capacity(64 << 10, message_file()?))
}

fn unreadable(error: io::Error) -> Failure {
    Failure::temporary(format_args!("cannot read the message: {error}"))
}

fn make_files_private() {
    umask(Mode::from_bits_truncate(0o077));
}
