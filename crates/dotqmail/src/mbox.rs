//! Appending to an mbox, with `>` before each line that matches `^>*From `.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nextmail_system::disk;
use nix::fcntl::OFlag;

const LOCK_WAIT: Duration = Duration::from_secs(30);
const FROM: &[u8] = b"From ";

pub fn append(path: &Path, head: &[u8], content: &mut impl BufRead, deadline: Instant) -> io::Result<()> {
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(OFlag::O_NONBLOCK.bits())
        .open(path)?;
    // Such as /dev/null, which can be neither synced nor cut back.
    if !file.metadata()?.is_file() {
        return write(&file, head, content);
    }
    lock(&file, deadline)?;
    let length = file.metadata()?.len();
    let written =
        write(&file, head, content).and_then(|()| file.sync_data()).and_then(|()| match path.parent() {
            Some(directory) if length == 0 => disk::sync_directory(directory),
            _ => Ok(()),
        });
    written.inspect_err(|_| _ = file.set_len(length))
}

fn lock(file: &File, deadline: Instant) -> io::Result<()> {
    let start = Instant::now();
    let deadline = deadline.min(start + LOCK_WAIT);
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

fn write(file: &File, head: &[u8], content: &mut impl BufRead) -> io::Result<()> {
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
