//! Appending to an mbox, with `>` before each line that matches `^>*From `.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nextmail_mail::date;
use nextmail_system::disk;
use nix::fcntl::OFlag;

pub const LOCK_WAIT: Duration = Duration::from_secs(30);
const FROM: &[u8] = b"From ";

/// The line that opens a message.
pub fn from_line(sender: &[u8], unix_seconds: u64) -> Vec<u8> {
    let sender = if sender.is_empty() { b"MAILER-DAEMON" } else { sender };
    let word: Vec<u8> =
        sender.iter().map(|&byte| if byte.is_ascii_whitespace() { b'-' } else { byte }).collect();
    [FROM, &word, format!(" {}\n", date::mbox(unix_seconds)).as_bytes()].concat()
}

/// Opens an mbox for appending, or makes it. A regular file is locked.
pub fn open(path: &Path, deadline: Instant) -> io::Result<File> {
    let deadline = deadline.min(Instant::now() + LOCK_WAIT);
    loop {
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(OFlag::O_NONBLOCK.bits())
            .open(path)?;
        let opened = file.metadata()?;
        if !opened.is_file() {
            return Ok(file);
        }
        lock(&file, deadline)?;
        // Whoever held the lock may have put another file in its place, as maildir2mbox does.
        if path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (opened.dev(), opened.ino())) {
            return Ok(file);
        }
        if Instant::now() >= deadline {
            return Err(io::Error::other("another program keeps replacing it"));
        }
    }
}

pub(crate) fn append(
    path: &Path,
    head: &[u8],
    content: &mut impl BufRead,
    deadline: Instant,
) -> io::Result<()> {
    let file = open(path, deadline)?;
    // Such as /dev/null, which can be neither synced nor cut back.
    if !file.metadata()?.is_file() {
        return write(&file, head, content);
    }
    let length = file.metadata()?.len();
    // After a crash in mid-line, this message would otherwise become part of the one that was cut.
    let mut last = *b"\n";
    let _ = File::open(path).and_then(|mbox| mbox.read_exact_at(&mut last, length.saturating_sub(1)));
    let head = &[if last == *b"\n" { &b""[..] } else { b"\n\n" }, head].concat();
    let written =
        write(&file, head, content).and_then(|()| file.sync_data()).and_then(|()| match path.parent() {
            Some(directory) if length == 0 => disk::sync_directory(directory),
            _ => Ok(()),
        });
    written.inspect_err(|_| _ = file.set_len(length))
}

fn lock(file: &File, deadline: Instant) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(
                    (start.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(100)),
                );
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("another program keeps it locked"));
            }
            locked => return Ok(locked?),
        }
    }
}

/// Adds one message, without syncing it.
pub fn write(file: &File, head: &[u8], content: &mut impl BufRead) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, file);
    out.write_all(head)?;
    quote(content, &mut out)?;
    out.flush()
}

/// The extra `>` goes just before `From `, so only those five bytes are ever held back.
fn quote(content: &mut impl BufRead, out: &mut impl Write) -> io::Result<()> {
    // How much of `From ` has been seen, while the line could still match.
    let mut matched = Some(0);
    let mut last = b'\n';
    loop {
        let mut rest = content.fill_buf()?;
        let length = rest.len();
        let Some(&end) = rest.last() else { break };
        last = end;
        while let Some((&byte, after)) = rest.split_first() {
            (matched, rest) = match matched {
                Some(0) if byte == b'>' => out.write_all(b">").map(|()| (Some(0), after))?,
                Some(4) if byte == b' ' => out.write_all(b">From ").map(|()| (None, after))?,
                Some(count) if byte == FROM[count] => (Some(count + 1), after),
                Some(count) => out.write_all(&FROM[..count]).map(|()| (None, rest))?,
                None => {
                    let line_end = memchr::memchr(b'\n', rest);
                    let (line, after) = rest.split_at(line_end.map_or(rest.len(), |end| end + 1));
                    out.write_all(line).map(|()| (line_end.map(|_| 0), after))?
                }
            };
        }
        content.consume(length);
    }
    out.write_all(&FROM[..matched.unwrap_or(0)])?;
    out.write_all(if last == b'\n' { b"\n" } else { b"\n\n" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_does_not_depend_on_where_the_buffers_end() {
        let message = b"From a\n>>From b\nFromage\n From c\n>\nFro";
        for capacity in 1..message.len() {
            let mut out = Vec::new();
            quote(&mut io::BufReader::with_capacity(capacity, &message[..]), &mut out).unwrap();
            assert_eq!(out, b">From a\n>>>From b\nFromage\n From c\n>\nFro\n\n");
        }
    }
}
