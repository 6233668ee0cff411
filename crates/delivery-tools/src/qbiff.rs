//! `qbiff`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nextmail_mail::printable_ascii;
use nextmail_oneshot::Failure;
use nextmail_system::{Ids, logins};
use nix::fcntl::OFlag;

const INDENT: &[u8] = b"    ";
const WIDTH: usize = 78;

/// A notice is a courtesy, so nothing that goes wrong here holds up the mail.
pub fn run() -> Result<u8, Failure> {
    if let [Ok(user), Ok(local), Ok(sender)] = ["USER", "LOCAL", "SENDER"].map(crate::variable)
        && let Ok(excerpt) = excerpt()
    {
        let envelope = [b"*** TO <", &local[..], b"> FROM <", &sender, b">"].concat();
        let notice =
            format!("\r\n\x07{}\r\n{}\r\n", printable_ascii(&envelope, '_'), printable_ascii(&excerpt, '/'));
        for terminal in logins::terminals(&user) {
            let _ = show(&terminal, &notice);
        }
    }
    Ok(0)
}

/// The subject, and as much of the body as fits on the line.
fn excerpt() -> io::Result<Vec<u8>> {
    let (mut message, mut text) = (crate::message()?, INDENT.to_vec());
    let ending = crate::header::read(&mut message, |name, value, _| {
        if name.eq_ignore_ascii_case(b"subject") && text.len() < WIDTH {
            text.extend(value);
        }
    })?;
    if ending.len() > 1 {
        text.push(b'\n');
    }
    text.extend(ending);
    if message.take(WIDTH as u64).read_to_end(&mut text)? > 0 && !text.ends_with(b"\n") {
        text.push(b'\n');
    }
    text.truncate(WIDTH);
    Ok(text)
}

fn show(name: &[u8], notice: &str) -> io::Result<()> {
    if name.starts_with(b"/") || name.contains(&b'.') {
        return Ok(());
    }
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let mut terminal = File::options()
        .append(true)
        .custom_flags(flags.bits())
        .open(Path::new("/dev").join(OsStr::from_bytes(name)))?;
    let device = terminal.metadata()?;
    // `biff y` sets the owner's x bit.
    if terminal.is_terminal() && device.mode() & 0o100 != 0 && device.uid() == Ids::current().uid {
        terminal.write_all(notice.as_bytes())?;
    }
    Ok(())
}
