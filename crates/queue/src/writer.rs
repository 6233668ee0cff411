//! Adding messages to the queue and taking them out, durably. One process at a time does this.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nextmail_mail::{Envelope, MessageId, Origin};
use nextmail_system::group_sync::GroupSync;
use nextmail_system::{clock, disk, log};

use crate::entry::{MOST_TRAILER_BYTES, Tally};
use crate::journal::{Journal, Record};
use crate::spares::{Scratch, Spares};
use crate::store::{JOURNAL, NEW, TMP};

/// Content up to this size goes through the journal; for more, writing it twice costs more than it saves.
const SMALL_BYTES: usize = 96 << 10;

/// Old mail is wiped after this long with no change, and at this interval if there is no such pause.
const QUIET: Duration = Duration::from_secs(3);
const LONGEST_UNWIPED: Duration = Duration::from_secs(60);

/// With less room than this on the disk, no files are kept for reuse.
const TIGHT_BYTES: u64 = 512 << 20;

pub struct Writer {
    new_path: PathBuf,
    new: File,
    new_sync: GroupSync,
    journal: Journal,
    spares: Spares,
    last_id: AtomicU64,
    changes: AtomicU64,
}

/// A message on its way in. Dropping it leaves nothing.
pub struct Draft<'a> {
    writer: &'a Writer,
    pub id: MessageId,
    pub born: u64,
    /// The content, until it proves large and moves to `scratch`.
    held: Vec<u8>,
    scratch: Option<Scratch<'a>>,
    tally: Tally,
}

impl Writer {
    /// Takes charge of the queue, and repairs what a crash left.
    pub fn open(root: &Path) -> io::Result<Self> {
        let journal = Journal::open(&root.join(JOURNAL))?;
        disk::sync_directory(root)?;
        let new_path = root.join(NEW);
        let writer = Self {
            new: File::open(&new_path)?,
            new_path,
            new_sync: GroupSync::default(),
            journal,
            spares: Spares::open(&root.join(TMP))?,
            last_id: AtomicU64::new(0),
            changes: AtomicU64::new(0),
        };
        writer.recover()?;
        writer.wipe()?;
        Ok(writer)
    }

    fn recover(&self) -> io::Result<()> {
        let mut left = HashSet::new();
        self.journal.replay(|record| match record {
            Record::Left(id) if left.insert(id) => self.unlink(id),
            _ => Ok(()),
        })?;
        let mut waiting = Vec::new();
        self.journal.replay(|record| match record {
            Record::Queued(id, file) if !left.contains(&id) => {
                waiting.push(id);
                if fs::read(self.path(id)).is_ok_and(|found| found == file) {
                    // After a failed sync the cache has bytes that the disk lacks, and calls them clean.
                    return File::options().write(true).open(self.path(id))?.write_all_at(file, 0);
                }
                self.unlink(id)?;
                let mut scratch = self.spares.take(0)?;
                scratch.write(file)?;
                scratch.publish(&self.new, &id.to_string())
            }
            _ => Ok(()),
        })?;
        self.secure(&waiting)
    }

    /// Ids are the time in microseconds, made unique, so they sort by age and do not repeat.
    pub fn draft(&self) -> Draft<'_> {
        let now = clock::since_epoch();
        let after = |last: u64| (last + 1).max(now.as_micros() as u64);
        let id = MessageId(after(self.last_id.update(Relaxed, Relaxed, after)));
        Draft {
            writer: self,
            id,
            born: now.as_secs(),
            held: Vec::new(),
            scratch: None,
            tally: Tally::default(),
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        disk::free_bytes(&self.new)
    }

    /// Takes messages out of the queue. After this, no crash brings them back.
    pub fn remove(&self, ids: &[MessageId]) -> io::Result<()> {
        let Some(hold) = self.journal.append(&ids.iter().map(|&id| Record::Left(id)).collect::<Vec<_>>())
        else {
            ids.iter().try_for_each(|&id| self.unlink(id))?;
            self.sync_names()?;
            return self.wipe();
        };
        let mut spares = Vec::new();
        let withdrawn = ids.iter().try_for_each(|&id| {
            // A full disk can refuse a new name, but not a removal.
            self.spares
                .withdraw(&self.new, &id.to_string())
                .map(|spare| spares.push(spare))
                .or_else(|_| self.unlink(id))
        });
        drop(hold);
        // Not before this may a file be overwritten: a power cut could still give it its old name.
        self.journal.sync();
        spares.into_iter().for_each(|spare| self.spares.keep(spare));
        // Counted last, so that a wipe which has seen the count has also seen these files.
        self.changes.fetch_add(1, Relaxed);
        if self.free_bytes().is_ok_and(|free| free < TIGHT_BYTES) {
            self.spares.clear();
        }
        withdrawn
    }

    /// Keeps room in the journal, and old mail out of it. It needs a thread of its own.
    pub fn keep_tidy(&self) -> ! {
        let (mut wiped, mut seen) = ((0, Instant::now()), (0, Instant::now()));
        loop {
            let mut result = self.journal.make_room(QUIET / 3, |ids| self.secure(ids));
            let changes = self.changes.load(Relaxed);
            if changes != seen.0 {
                seen = (changes, Instant::now());
            }
            if changes == wiped.0 {
                wiped.1 = Instant::now();
            } else if result.is_ok() && (seen.1.elapsed() > QUIET || wiped.1.elapsed() > LONGEST_UNWIPED) {
                result = self.wipe().map(|()| wiped = (changes, Instant::now()));
            }
            // The journal still has the messages, and a fresh start rewrites their files from it.
            if let Err(error) = result {
                log::fatal(format_args!("cannot sync the queue: {error}"));
            }
        }
    }

    /// Leaves each waiting message durable in its own file, and no copy of any other.
    pub fn wipe(&self) -> io::Result<()> {
        self.spares.clear();
        self.journal.wipe(|ids| self.secure(ids))
    }

    fn secure(&self, ids: &[MessageId]) -> io::Result<()> {
        let files = || {
            let opened = ids.iter().map(|&id| File::open(self.path(id)));
            opened.filter(|file| !matches!(file, Err(error) if error.kind() == io::ErrorKind::NotFound))
        };
        // Started together, the writes share their trips to the disk.
        files().flatten().for_each(|file| disk::start_writing(&file));
        files().try_for_each(|file| file?.sync_data())?;
        self.sync_names()
    }

    fn sync_names(&self) -> io::Result<()> {
        self.new_sync.sync(|_| disk::sync_directory(&self.new_path))
    }

    fn path(&self, id: MessageId) -> PathBuf {
        self.new_path.join(id.to_string())
    }

    fn unlink(&self, id: MessageId) -> io::Result<()> {
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

impl Draft<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.tally.add(bytes);
        if self.scratch.is_none() && self.tally.size > SMALL_BYTES as u64 {
            self.scratch.insert(self.writer.spares.take(u64::MAX)?).write(&std::mem::take(&mut self.held))?;
        }
        match &mut self.scratch {
            Some(scratch) => scratch.write(bytes)?,
            None => self.held.extend_from_slice(bytes),
        }
        Ok(())
    }

    /// What has been written so far.
    pub fn content(&self) -> impl Read {
        struct FromStart<'a>(&'a Draft<'a>, u64);
        impl Read for FromStart<'_> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let amount = match &self.0.scratch {
                    Some(scratch) => scratch.file.read_at(buffer, self.1)?,
                    None => (&self.0.held[self.1 as usize..]).read(buffer)?,
                };
                self.1 += amount as u64;
                Ok(amount)
            }
        }
        FromStart(self, 0).take(self.tally.size)
    }

    /// On success the message is in the queue, and a power cut cannot take it out.
    pub fn commit(self, uid: u32, origin: Origin, envelope: Envelope) -> io::Result<()> {
        let Self { writer, id, born, held: mut bytes, scratch, tally } = self;
        let trailer_start = bytes.len();
        tally.entry(id, born, uid, origin, envelope).write_trailer(&mut bytes);
        if (bytes.len() - trailer_start) as u64 >= MOST_TRAILER_BYTES {
            return Err(io::Error::other("the envelope is too large to be read back"));
        }
        let is_small = scratch.is_none() && bytes.len() < 2 * SMALL_BYTES;
        let mut scratch = scratch.map_or_else(|| writer.spares.take(bytes.len() as u64), Ok)?;
        scratch.write(&bytes)?;
        scratch.finish()?;

        // The file gets its name only once its content is safe, so a crash leaves none half-made.
        let hold = is_small.then(|| writer.journal.append(&[Record::Queued(id, &bytes)])).flatten();
        writer.changes.fetch_add(1, Relaxed);
        match hold {
            Some(_) => writer.journal.sync(),
            None => scratch.file.sync_data()?,
        }
        let mut published = scratch.publish(&writer.new, &id.to_string());
        if hold.is_none() {
            published = published.and_then(|()| writer.sync_names());
        }
        drop(hold);
        if published.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AlreadyExists) {
            // The sender will try again; at worst, this copy is delivered as well.
            let _ = writer.remove(&[id]);
        }
        published
    }
}

#[cfg(test)]
mod tests;
