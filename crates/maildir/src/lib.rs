//! Maildir++: durable delivery, folders and quota.

mod quota;
mod shared;

use std::fs::{self, File};
use std::io::{self, BufRead, IoSlice, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nextmail_mail::{Quota, fold_name};
use nextmail_system::{clock, disk};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use shared::Shared;

/// A Maildir, or one of the folders in it.
pub struct Maildir {
    path: PathBuf,
    /// In place of the limit in `maildirsize`.
    quota: Option<Quota>,
}

#[derive(Debug)]
pub enum NotDelivered {
    OverQuota,
    Io(io::Error),
}

impl From<io::Error> for NotDelivered {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Maildir {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), quota: None }
    }

    /// An unlimited quota leaves the matter to `maildirsize`.
    pub fn with_quota(self, quota: Quota) -> Self {
        Self { quota: Some(quota).filter(|quota| !quota.is_unlimited()), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes whatever is missing, durably. The parent must exist.
    pub fn create(&self) -> io::Result<()> {
        for part in ["tmp", "new", "cur"] {
            fs::DirBuilder::new().mode(0o700).recursive(true).create(self.path.join(part))?;
            disk::sync_directory(&self.path.join(part))?;
        }
        disk::sync_directory(&self.path)?;
        disk::sync_directory(&self.path.join(".."))
    }

    /// Writes a new limit for other tools to see, or lifts it.
    pub fn set_quota(self, quota: Quota) -> io::Result<()> {
        match fs::remove_file(self.path.join(quota::FILE)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => self.with_quota(quota).room().map(drop),
        }
    }

    /// The folder that an address extension names, in any letter case, with `.` between levels.
    /// The name is only compared, so it cannot reach outside.
    pub fn folder(&self, name: &[u8]) -> io::Result<Option<Self>> {
        let wanted = fold_name(name);
        let mut matches = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let found = entry?.file_name();
            let Some(stored) = found.as_encoded_bytes().strip_prefix(b".") else { continue };
            // Servers set to UTF-8 store names as they are.
            let shown =
                encodify::utf7::IMAP.decode(stored).map_or_else(|_| stored.to_vec(), String::into_bytes);
            if fold_name(&shown) == wanted && self.path.join(&found).join("new").is_dir() {
                matches.push((shown != name, found));
            }
        }
        let Some((_, found)) = matches.into_iter().min() else { return Ok(None) };
        // Trash is outside the quota, so senders could fill the disk through it.
        if found == quota::UNCOUNTED_FOLDER && self.room()?.is_some() {
            return Ok(None);
        }
        Ok(Some(Self { path: self.path.join(found), quota: self.quota }))
    }

    /// The size of the largest message that fits, if there is a quota.
    pub fn room(&self) -> io::Result<Option<u64>> {
        let root = self.quota_root();
        let shared = Shared::of(&root);
        let _reserved = shared.reserved.lock();
        Ok(quota::Ledger::read(&root, self.quota, 1)?.map(|ledger| ledger.room()))
    }

    /// Stores `head` and then `size` bytes of `content`. On success a power cut cannot lose them.
    pub fn deliver(&self, head: &[u8], content: &mut impl BufRead, size: u64) -> Result<(), NotDelivered> {
        let size = head.len() as u64 + size;
        let root = self.quota_root();
        let shared = Shared::of(&root);
        let reservation = quota::Reservation::make(&shared, &root, self.quota, size)?;
        self.store(head, content, size)?;
        reservation.into_iter().for_each(quota::Reservation::charge);
        Ok(())
    }

    fn store(&self, head: &[u8], content: &mut impl BufRead, size: u64) -> io::Result<()> {
        let new_path = self.path.join("new");
        let (tmp, new) = (disk::open_directory(&self.path.join("tmp"))?, disk::open_directory(&new_path)?);
        let name = format!("{},S={size}", unique_name());
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut file = File::from(openat(&tmp, name.as_str(), flags, Mode::from_bits_truncate(0o600))?);
        let remove = |directory: &File| _ = unlinkat(directory, name.as_str(), UnlinkatFlags::NoRemoveDir);

        let written = copy(head, content, &mut file).and_then(|written| match written == size {
            true => file.sync_all(),
            false => Err(io::Error::other("the message changed its size")),
        });
        written
            .and_then(|()| disk::move_without_replacing(&tmp, &name, &new, &name))
            .inspect_err(|_| remove(&tmp))?;
        Shared::of(&new_path).names.sync(|_| new.sync_all()).inspect_err(|_| remove(&new))
    }

    /// A folder's mail is charged to the Maildir that it is in.
    fn quota_root(&self) -> PathBuf {
        let is_folder = self.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let parent = self.path.parent().filter(|parent| {
            is_folder && (self.path.join("maildirfolder").exists() || parent.join("new").is_dir())
        });
        parent.unwrap_or(&self.path).into()
    }
}

/// Writes straight from the reader's buffer; a short message takes one call.
fn copy(mut head: &[u8], content: &mut impl BufRead, file: &mut File) -> io::Result<u64> {
    let mut total = 0;
    loop {
        let body = content.fill_buf()?;
        if head.is_empty() && body.is_empty() {
            return Ok(total);
        }
        let written = match file.write_vectored(&[IoSlice::new(head), IoSlice::new(body)])? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => written,
        };
        content.consume(written.saturating_sub(head.len()));
        head = head.get(written..).unwrap_or_default();
        total += written as u64;
    }
}

/// The microseconds tell apart processes that had the same id within one second.
fn unique_name() -> String {
    static COUNTER: AtomicU64 = AtomicU64::new(0);
    static PID: LazyLock<u32> = LazyLock::new(std::process::id);
    static HOST: LazyLock<String> = LazyLock::new(|| {
        let host = nix::unistd::gethostname().unwrap_or_default();
        host.to_string_lossy().replace('/', "\\057").replace(':', "\\072").replace(',', "\\054")
    });
    let now = clock::since_epoch();
    format!(
        "{}.M{:06}P{}Q{}.{}",
        now.as_secs(),
        now.subsec_micros(),
        *PID,
        COUNTER.fetch_add(1, Relaxed),
        *HOST
    )
}

#[cfg(test)]
mod tests;
