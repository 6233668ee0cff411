//! Delivery. Messages that wait together are synced together, and share their trips to the disk.

use std::fs::File;
use std::io::{self, BufRead, IoSlice, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use nextmail_system::{clock, disk};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::quota::{Refusal, Reservation};
use crate::shared::Shared;
use crate::{Maildir, NotDelivered};

#[derive(Default)]
pub struct Batch {
    /// The Maildir of all that is in `written`.
    place: Option<Place>,
    written: Vec<Written>,
    results: Vec<Result<(), Arc<io::Error>>>,
}

/// Names one message of a batch.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

struct Place {
    path: PathBuf,
    tmp: File,
    new: File,
    shared: Arc<Shared>,
}

/// A file in `tmp/`.
struct Written {
    file: File,
    name: String,
    reservation: Option<Reservation>,
}

impl Batch {
    /// Writes `head` and then `size` bytes of `content`. They are not delivered until [`Self::commit`].
    pub fn add(
        &mut self,
        maildir: &Maildir,
        head: &[u8],
        content: &mut impl BufRead,
        size: u64,
    ) -> Result<Ticket, NotDelivered> {
        let size = head.len() as u64 + size;
        if self.place.as_ref().is_some_and(|place| place.path != maildir.path) {
            self.flush();
        }
        let reservation = loop {
            // Waiting for others while holding room could wait for ever.
            match Reservation::make(maildir, size, self.written.is_empty())? {
                Ok(reservation) => break reservation,
                Err(Refusal::OverQuota) => return Err(NotDelivered::OverQuota),
                Err(Refusal::WouldWait) => self.flush(),
            }
        };
        let place = self.place.take().map_or_else(|| Place::open(&maildir.path), Ok)?;
        let place = self.place.insert(place);
        let name = format!("{},S={size}", unique_name());
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut file = File::from(
            openat(&place.tmp, name.as_str(), flags, Mode::S_IRUSR | Mode::S_IWUSR)
                .map_err(io::Error::from)?,
        );
        copy(head, content, size, &mut file).inspect_err(|_| remove(&place.tmp, &name))?;
        self.written.push(Written { file, name, reservation });
        Ok(Ticket(self.results.len() + self.written.len() - 1))
    }

    /// On success, a power cut cannot lose the message.
    pub fn commit(&mut self, ticket: Ticket) -> Result<(), Arc<io::Error>> {
        self.flush();
        self.results[ticket.0].clone()
    }

    fn flush(&mut self) {
        let Some(Place { tmp, new, shared, .. }) = self.place.take() else { return };
        let written = std::mem::take(&mut self.written);
        if written.len() > 1 {
            written.iter().for_each(|message| disk::start_writing(&message.file));
        }
        // Every sync comes before the first move, which would dirty `tmp/` again.
        let synced: Vec<_> = written.iter().map(|message| message.file.sync_all()).collect();
        let publish = |(synced, Written { name, .. }): (io::Result<()>, &Written)| {
            synced
                .and_then(|()| disk::move_without_replacing(&tmp, name, &new, name))
                .inspect_err(|_| remove(&tmp, name))
        };
        let moved: Vec<_> = synced.into_iter().zip(&written).map(publish).collect();
        let named = shared.names.sync(|_| new.sync_all()).map_err(Arc::new);
        for (moved, Written { name, reservation, .. }) in moved.into_iter().zip(written) {
            let result =
                moved.map_err(Arc::new).and_then(|()| named.clone().inspect_err(|_| remove(&new, &name)));
            reservation.filter(|_| result.is_ok()).into_iter().for_each(Reservation::charge);
            self.results.push(result);
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Some(place) = &self.place {
            self.written.iter().for_each(|message| remove(&place.tmp, &message.name));
        }
    }
}

impl Place {
    fn open(path: &Path) -> io::Result<Self> {
        let (tmp, new) = (disk::open_directory(&path.join("tmp"))?, disk::open_directory(&path.join("new"))?);
        Ok(Self { path: path.into(), tmp, new, shared: Shared::of(path) })
    }
}

fn remove(directory: &File, name: &str) {
    let _ = unlinkat(directory, name, UnlinkatFlags::NoRemoveDir);
}

/// Writes straight from the reader's buffer; a short message takes one call.
fn copy(mut head: &[u8], content: &mut impl BufRead, size: u64, file: &mut File) -> io::Result<()> {
    let mut total = 0;
    loop {
        let body = content.fill_buf()?;
        if head.is_empty() && body.is_empty() {
            return if total == size {
                Ok(())
            } else {
                Err(io::Error::other("the message changed its size"))
            };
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
