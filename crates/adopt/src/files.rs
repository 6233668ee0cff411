//! Small file operations that can be done twice.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use nextmail_system::disk;

/// Device and inode. A path alone may mean another file to a process in another namespace.
pub type Identity = (u64, u64);

pub fn identity(path: impl AsRef<Path>) -> Option<Identity> {
    path.as_ref().metadata().ok().map(|found| (found.dev(), found.ino()))
}

pub fn is_same_file(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// A link counts, even if it leads nowhere.
pub fn is_present(path: impl AsRef<Path>) -> bool {
    path.as_ref().symlink_metadata().is_ok()
}

/// Sorted. A directory that cannot be listed has nothing in it.
pub fn listing(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// `None` if the file was not there.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Removes those that are there, durably.
pub fn remove(paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let mut changed = Vec::new();
    for path in paths {
        let removed = if_present(fs::remove_file(&path));
        changed.extend(removed.with_context(|| format!("cannot remove {}", path.display()))?.map(|()| path));
    }
    sync_names(&changed)
}

pub fn remove_tree(path: &Path) -> Result<()> {
    if_present(fs::remove_dir_all(path)).with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(())
}

/// Syncs each directory that holds any of the files.
pub fn sync_names(paths: &[PathBuf]) -> Result<()> {
    for directory in paths.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
        disk::sync_directory(directory).with_context(|| format!("cannot sync {}", directory.display()))?;
    }
    Ok(())
}

pub fn write(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    remove_drafts(path)?;
    disk::replace(path, content, mode).with_context(|| format!("cannot write {}", path.display()))
}

/// What [`write`] leaves when it is killed.
pub fn remove_drafts(path: &Path) -> Result<()> {
    let is_draft = |found: &PathBuf| {
        let middle = name_of(found).strip_prefix(name_of(path)).and_then(|rest| rest.strip_suffix(".tmp"));
        middle.and_then(|middle| middle.strip_prefix('.')).is_some_and(|pid| pid.parse::<u32>().is_ok())
    };
    remove(listing(Path::new(".").join(path).with_file_name("")).into_iter().filter(is_draft))
}
