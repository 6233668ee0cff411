//! `maildir2mbox`.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bstr::ByteSlice;
use nextmail_dotqmail::mbox;
use nextmail_oneshot::Failure;
use nextmail_system::{clock, disk, log};

/// After this long unused, a file in `tmp/` is the remains of a failed delivery.
const ABANDONED_SECONDS: i64 = 36 * 3600;

pub fn run() -> Result<u8, Failure> {
    let path = |name| {
        let value = std::env::var_os(name).map(PathBuf::from);
        value.ok_or_else(|| Failure::temporary(format_args!("{name} is not set")))
    };
    let (mailbox, draft, maildir) = (path("MAIL")?, path("MAILTMP")?, path("MAILDIR")?);
    crate::make_files_private();
    std::env::set_current_dir(&maildir).map_err(cannot("enter", &maildir))?;
    for (path, file) in files_in("tmp").unwrap_or_default() {
        if clock::now().cast_signed() > file.atime().max(file.mtime()).saturating_add(ABANDONED_SECONDS) {
            let _ = fs::remove_file(path);
        }
    }
    let list = |part| files_in(part).map_err(cannot("list the mail in", &maildir));
    let mut messages = [list("new")?, list("cur")?].concat();
    messages.sort_by_cached_key(|(path, file)| (file.mtime(), file.mtime_nsec(), path.clone()));
    if !messages.is_empty() {
        add_to(&mailbox, &draft, &messages)?;
    }
    for (path, _) in messages {
        if let Err(error) = fs::remove_file(&path) {
            log::warning(format_args!(
                "cannot remove {}, so it will be copied again: {error}",
                path.display()
            ));
        }
    }
    Ok(0)
}

fn cannot(action: &str, path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::temporary(format_args!("cannot {action} {}: {error}", path.display()))
}

fn files_in(part: &str) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(part)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".")
            && let Some(file) = entry.path().metadata().ok().filter(Metadata::is_file)
        {
            files.push((entry.path(), file));
        }
    }
    Ok(files)
}

/// The mbox gets all the messages, durably, or none.
fn add_to(mailbox: &Path, draft: &Path, messages: &[(PathBuf, Metadata)]) -> Result<(), Failure> {
    let locked = mbox::open(mailbox, Instant::now() + mbox::LOCK_WAIT).map_err(cannot("lock", mailbox))?;
    let old = locked.metadata()?;
    if !old.is_file() {
        return Err(Failure::temporary(format_args!("{} is not a regular file", mailbox.display())));
    }
    if draft.metadata().is_ok_and(|draft| (draft.dev(), draft.ino()) == (old.dev(), old.ino())) {
        return Err(Failure::temporary("MAILTMP and MAIL are the same file"));
    }
    let mut new = File::create(draft).map_err(cannot("make", draft))?;
    let mut replace = || {
        File::open(mailbox)
            .and_then(|mut old| io::copy(&mut old, &mut new))
            .map_err(cannot("copy", mailbox))?;
        for (path, file) in messages {
            append(&new, path, file.mtime().max(0).cast_unsigned()).map_err(cannot("copy", path))?;
        }
        new.sync_all().map_err(cannot("write", draft))?;
        fs::rename(draft, mailbox).map_err(cannot("replace", mailbox))
    };
    replace().inspect_err(|_| _ = fs::remove_file(draft))?;
    disk::sync_directory(mailbox.parent().unwrap_or(Path::new("."))).map_err(cannot("sync", mailbox))
}

fn append(mailbox: &File, path: &Path, delivered: u64) -> io::Result<()> {
    let mut content = BufReader::with_capacity(64 << 10, File::open(path)?);
    let first_line = ByteSlice::lines(content.fill_buf()?).next().unwrap_or_default();
    let sender = first_line.strip_prefix(b"Return-Path: <").and_then(|rest| rest.strip_suffix(b">"));
    let from_line = mbox::from_line(sender.unwrap_or(b"XXX"), delivered);
    mbox::write(mailbox, &from_line, &mut content)
}
