//! Maildir++: durable delivery, folders and quota.

mod batch;
mod quota;
mod shared;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nextmail_mail::{Quota, fold_name};
use nextmail_system::disk;

pub use batch::{Batch, Ticket};
use quota::{Limit, Usage, Wanted};
use shared::Shared;

/// A Maildir, or one of the folders in it.
pub struct Maildir {
    path: PathBuf,
    limit: Limit,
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
        Self { path: path.into(), limit: Limit::Stated }
    }

    /// This quota alone counts, even if it is unlimited, and `maildirsize` is made to agree.
    pub fn with_quota(self, quota: Quota) -> Self {
        Self { limit: Limit::Imposed(quota), ..self }
    }

    /// `maildirsize` is neither read nor written.
    pub fn ignoring_quota(self) -> Self {
        Self { limit: Limit::Ignored, ..self }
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
        Ok(Some(Self { path: self.path.join(found), limit: self.limit }))
    }

    /// The size of the largest message that fits, if there is a quota.
    pub fn room(&self) -> io::Result<Option<u64>> {
        let root = self.quota_root();
        let shared = Shared::of(&root);
        let reserved = shared.reserved.lock();
        // A recount beside deliveries in progress could count them twice.
        let wanted = if *reserved == Usage::default() { Wanted::Unknown } else { Wanted::Exactly(1) };
        Ok(quota::Ledger::read(&root, self.limit, wanted)?.map(|ledger| ledger.room()))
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

#[cfg(test)]
mod tests;
