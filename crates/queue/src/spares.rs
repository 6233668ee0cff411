//! Files in `tmp/`. Overwriting the file of a message that has left costs far less than making one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use nextmail_system::disk;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::{Mode, fchmod, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use parking_lot::Mutex;

const PREFIX: &str = "spare.";

/// Size classes, so that a short message does not free the blocks that a long one could use:
/// the longest file in each, and how many to keep.
const CLASSES: [(u64, usize); 3] = [(16 << 10, 4096), (128 << 10, 256), (2 << 20, 128)];

pub struct Spares {
    directory: File,
    counter: AtomicU64,
    kept: Mutex<[Vec<Spare>; CLASSES.len()]>,
}

pub struct Spare {
    name: String,
    length: u64,
}

/// A file being written, which is removed unless it is published.
pub struct Scratch<'a> {
    spares: &'a Spares,
    spare: Option<Spare>,
    pub file: File,
    written: u64,
}

impl Spares {
    /// Removes what an earlier run left.
    pub fn open(path: &Path) -> io::Result<Self> {
        for file in fs::read_dir(path)? {
            let file = file?;
            if file.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
                fs::remove_file(file.path())?;
            } else {
                crate::Deposit::remove_if_abandoned(&file);
            }
        }
        Ok(Self { directory: File::open(path)?, counter: AtomicU64::new(0), kept: Mutex::default() })
    }

    /// A file for at least `length` bytes.
    pub fn take(&self, length: u64) -> io::Result<Scratch<'_>> {
        let used = self.kept.lock()[..=class(length).unwrap_or(CLASSES.len() - 1)]
            .iter_mut()
            .rev()
            .find_map(Vec::pop);
        let is_new = used.is_none();
        let spare = used.unwrap_or_else(|| Spare { name: self.new_name(), length: 0 });
        let mode = Mode::from_bits_truncate(0o640);
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.directory, spare.name.as_str(), flags, mode)?);
        let scratch = Scratch { spares: self, spare: Some(spare), file, written: 0 };
        if is_new {
            fchmod(&scratch.file, mode)?;
        }
        Ok(scratch)
    }

    /// Moves a file out of `from`. It may be given to [`Self::keep`] once no crash can bring it back.
    pub fn withdraw(&self, from: &File, name: &str) -> io::Result<Spare> {
        let length = fstatat(from, name, nix::fcntl::AtFlags::empty())?.st_size.cast_unsigned();
        let spare = Spare { name: self.new_name(), length };
        renameat(from, name, &self.directory, spare.name.as_str())?;
        Ok(spare)
    }

    pub fn keep(&self, spare: Spare) {
        let mut kept = self.kept.lock();
        match class(spare.length).filter(|&class| kept[class].len() < CLASSES[class].1) {
            Some(class) => kept[class].push(spare),
            None => {
                drop(kept);
                self.remove(&spare);
            }
        }
    }

    /// Removes all that are kept, and the old mail in them.
    pub fn clear(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        kept.iter().flatten().for_each(|spare| self.remove(spare));
    }

    fn new_name(&self) -> String {
        format!("{PREFIX}{}", self.counter.fetch_add(1, Ordering::Relaxed))
    }

    fn remove(&self, spare: &Spare) {
        // One that stays is removed at the next start.
        let _ = unlinkat(&self.directory, spare.name.as_str(), UnlinkatFlags::NoRemoveDir);
    }
}

fn class(length: u64) -> Option<usize> {
    CLASSES.iter().position(|(longest, _)| length <= *longest)
}

impl Scratch<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.written)?;
        self.written += bytes.len() as u64;
        Ok(())
    }

    /// Cuts off what is left of the old mail.
    pub fn finish(&mut self) -> io::Result<()> {
        match &self.spare {
            Some(spare) if spare.length > self.written => self.file.set_len(self.written),
            _ => Ok(()),
        }
    }

    pub fn publish(mut self, directory: &File, name: &str) -> io::Result<()> {
        let spare = self.spare.as_ref().expect("only this function takes it");
        disk::move_without_replacing(&self.spares.directory, &spare.name, directory, name)?;
        self.spare = None;
        Ok(())
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Some(spare) = &self.spare {
            self.spares.remove(spare);
        }
    }
}
