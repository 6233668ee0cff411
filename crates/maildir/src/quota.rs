//! `maildirsize`: a limit on its first line, and then changes that add up to the usage.

use std::fs::{self, File};
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bstr::ByteSlice;
use nextmail_mail::Quota;
use nextmail_system::disk;

use crate::Maildir;
use crate::shared::Shared;

pub const FILE: &str = "maildirsize";
pub const UNCOUNTED_FOLDER: &str = ".Trash";

/// Maildir++ has a file this long recounted, and one this old before it may refuse mail.
const LONGEST_FILE: u64 = 5120;
const TRUSTED_FOR: Duration = Duration::from_secs(15 * 60);

/// With less room than the first, most mail is refused; with more than the second, hardly any.
const USUAL_MESSAGE: u64 = 64 << 10;
const AMPLE_ROOM: u64 = 256 << 20;

/// Where a Maildir's quota comes from.
#[derive(Clone, Copy)]
pub enum Limit {
    /// By the first line of `maildirsize`.
    Stated,
    Imposed(Quota),
    Ignored,
}

impl Limit {
    /// Whether there can be a quota to keep to.
    fn may_apply(self, root: &Path) -> io::Result<bool> {
        match self {
            Self::Stated => root.join(FILE).try_exists(),
            Self::Imposed(quota) if quota.is_unlimited() => {
                // A delivery that began before the limit was lifted may have written it back.
                let _ = fs::remove_file(root.join(FILE));
                Ok(false)
            }
            Self::Imposed(_) => Ok(true),
            Self::Ignored => Ok(false),
        }
    }
}

/// The size of the message that room is wanted for.
#[derive(Clone, Copy)]
pub enum Wanted {
    Exactly(u64),
    Unknown,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Usage {
    bytes: u64,
    messages: u64,
}

pub struct Ledger {
    quota: Quota,
    usage: Usage,
}

impl Ledger {
    /// `None` if there is no quota. A doubtful file that might refuse what is `wanted` is recounted.
    pub fn read(root: &Path, limit: Limit, wanted: Wanted) -> io::Result<Option<Self>> {
        if !limit.may_apply(root)? {
            return Ok(None);
        }
        let imposed = if let Limit::Imposed(quota) = limit { Some(quota) } else { None };
        let (mut text, mut written) = (Vec::new(), SystemTime::UNIX_EPOCH);
        match disk::open_without_waiting(&root.join(FILE)) {
            Err(error) if error.kind() == NotFound => {}
            file => {
                let file = file?;
                written = file.metadata()?.modified()?;
                file.take(LONGEST_FILE).read_to_end(&mut text)?;
            }
        }
        let mut lines =
            text.lines().map(|line| line.to_str().unwrap_or("?").trim()).filter(|line| !line.is_empty());
        let stated = lines.next().and_then(Quota::parse);
        let Some(quota) = imposed.or(stated).filter(|quota| !quota.is_unlimited()) else { return Ok(None) };
        let changes: Vec<_> = lines.collect();
        let recorded = sum(&changes).filter(|_| stated == Some(quota) && (text.len() as u64) < LONGEST_FILE);
        let (likely, most) = match wanted {
            Wanted::Exactly(size) => (size, size),
            Wanted::Unknown => (USUAL_MESSAGE, AMPLE_ROOM),
        };
        let is_trusted =
            |room| room >= most || (room >= likely || changes.len() == 1) && is_fresh(root, written);
        match recorded.map(|usage| Self { quota, usage }) {
            Some(ledger) if is_trusted(ledger.room()) => Ok(Some(ledger)),
            _ => {
                let usage = count(root)?;
                // If this fails, the count is still right and the next reader makes another.
                let _ = disk::replace(
                    &root.join(FILE),
                    format!("{quota}\n{} {}\n", usage.bytes, usage.messages).as_bytes(),
                    0o600,
                );
                Ok(Some(Self { quota, usage }))
            }
        }
    }

    pub fn room(&self) -> u64 {
        self.room_after(Usage::default())
    }

    fn room_after(&self, more: Usage) -> u64 {
        let left = |limit: u64, used: u64| if limit == 0 { u64::MAX } else { limit.saturating_sub(used) };
        match left(self.quota.messages, self.usage.messages + more.messages) {
            0 => 0,
            _ => left(self.quota.bytes, self.usage.bytes.saturating_add(more.bytes)),
        }
    }
}

/// `None` if there are no changes, or they make no sense.
fn sum(changes: &[&str]) -> Option<Usage> {
    changes.first()?;
    let (bytes, messages) = changes.iter().try_fold((0i64, 0i64), |(bytes, messages), line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse().ok());
        Some((bytes.checked_add(numbers.next()??)?, messages.checked_add(numbers.next()??)?))
    })?;
    Some(Usage { bytes: bytes.try_into().ok()?, messages: messages.try_into().ok()? })
}

/// Many tools delete mail and leave `maildirsize` as it was.
fn is_fresh(root: &Path, written: SystemTime) -> bool {
    let is_changed =
        |part: &PathBuf| part.metadata().and_then(|part| part.modified()).is_ok_and(|time| time > written);
    written.elapsed().is_ok_and(|age| age <= TRUSTED_FOR)
        && counted_directories(root).is_ok_and(|parts| !parts.iter().any(is_changed))
}

fn counted_directories(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = vec![root.to_owned()];
    for entry in fs::read_dir(root)? {
        let name = entry?.file_name();
        if name.as_encoded_bytes().starts_with(b".") && name != UNCOUNTED_FOLDER {
            folders.push(root.join(name));
        }
    }
    Ok(folders.iter().flat_map(|folder| [folder.join("new"), folder.join("cur")]).collect())
}

fn count(root: &Path) -> io::Result<Usage> {
    let mut usage = Usage::default();
    for part in counted_directories(root)? {
        let files = match fs::read_dir(part) {
            // A folder that the owner cannot read must not stop the mail for all the others.
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => continue,
            files => files?,
        };
        for file in files {
            let file = file?;
            let name = file.file_name().into_encoded_bytes();
            let in_name = name.split_once_str(",S=").and_then(|(_, rest)| {
                rest.split(|byte| !byte.is_ascii_digit()).next()?.to_str().ok()?.parse().ok()
            });
            // A file that has gone meanwhile is not counted.
            if let Some(size) =
                in_name.or_else(|| Some(file.metadata().ok()?.len())).filter(|_| !name.starts_with(b"."))
            {
                usage = Usage { bytes: usage.bytes.saturating_add(size), messages: usage.messages + 1 };
            }
        }
    }
    Ok(usage)
}

/// Room that is promised to one delivery, so that parallel ones cannot overfill a mailbox together.
pub struct Reservation {
    shared: Arc<Shared>,
    root: PathBuf,
    size: u64,
    is_charged: bool,
}

pub enum Refusal {
    OverQuota,
    /// It depends on deliveries in progress, which may yet fail or have been counted twice.
    WouldWait,
}

impl Reservation {
    /// Gives `None` if there is no quota.
    pub fn make(maildir: &Maildir, size: u64, may_wait: bool) -> io::Result<Result<Option<Self>, Refusal>> {
        let root = maildir.quota_root();
        if !maildir.limit.may_apply(&root)? {
            return Ok(Ok(None));
        }
        let shared = Shared::of(&root);
        let mut reserved = shared.reserved.lock();
        loop {
            let Some(ledger) = Ledger::read(&root, maildir.limit, Wanted::Exactly(size))? else {
                return Ok(Ok(None));
            };
            if ledger.room_after(*reserved) >= size {
                *reserved = Usage { bytes: reserved.bytes + size, messages: reserved.messages + 1 };
                return Ok(Ok(Some(Self { shared: shared.clone(), root, size, is_charged: false })));
            }
            match reserved.messages {
                0 => return Ok(Err(Refusal::OverQuota)),
                _ if may_wait => shared.released.wait(&mut reserved),
                _ => return Ok(Err(Refusal::WouldWait)),
            }
        }
    }

    pub fn charge(mut self) {
        self.is_charged = true;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reserved = self.shared.reserved.lock();
        if self.is_charged {
            // The mail is delivered either way, and the next recount makes good a missing line.
            let file = File::options().append(true).open(self.root.join(FILE));
            let _ = file.and_then(|mut file| file.write_all(format!("{} 1\n", self.size).as_bytes()));
        }
        *reserved = Usage { bytes: reserved.bytes - self.size, messages: reserved.messages - 1 };
        self.shared.released.notify_all();
    }
}
