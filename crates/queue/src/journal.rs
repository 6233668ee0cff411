//! A preallocated ring of segments. Syncing it changes no metadata, which makes it the cheapest
//! way to put a small message, or the news that one has left, beyond a power cut.
//!
//! Every record opens with its segment's random salt. So records are found by searching, whatever
//! holes a crash left between them, and neither old bytes nor a message's content can pass for one.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nextmail_mail::MessageId;
use nextmail_system::group_sync::{GroupSync, LANES};
use nextmail_system::{log, process};
use parking_lot::{Condvar, Mutex};

use crate::damaged;

const SEGMENTS: u64 = 8;
const SEGMENT_BYTES: u64 = 4 << 20;
const PAGE_BYTES: u64 = 4096;
const MAGIC: &[u8] = b"nextmail-journal ";
const VERSION: &[u8] = b"001\n";

/// Segments are reclaimed while fewer than this many are free.
const FREE_WANTED: usize = 2;

const QUEUED: u8 = b'Q';
const LEFT: u8 = b'L';

type Salt = [u8; 16];

pub enum Record<'a> {
    /// The whole of a message file.
    Queued(MessageId, &'a [u8]),
    Left(MessageId),
}

pub struct Journal {
    /// One description for each lane: the kernel reports a failed write once to each.
    files: Vec<File>,
    group: GroupSync,
    ring: Mutex<Ring>,
    filling: Condvar,
    /// The next sequence number. Whoever holds it may reclaim.
    reclaiming: Mutex<u64>,
}

#[derive(Default)]
struct Ring {
    /// Oldest first. The last takes new records.
    used: VecDeque<Segment>,
    free: VecDeque<Segment>,
}

struct Segment {
    start: u64,
    salt: Salt,
    /// Where the next record goes, from `start`.
    end: u64,
    /// How far old mail may reach, from `start`.
    stale: u64,
    queued: Vec<MessageId>,
    holds: Hold,
}

/// While it lives, the segment that a record went into is not reclaimed.
#[derive(Clone, Default)]
pub struct Hold(Arc<()>);

impl Journal {
    /// Waits until no other process has the journal. What it holds stays until [`Self::wipe`].
    pub fn open(path: &Path) -> io::Result<Self> {
        let open =
            |_| File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let files = (0..LANES).map(open).collect::<io::Result<Vec<_>>>()?;
        files[0].lock()?;
        // Real zeros: the first write to space that is merely reserved changes metadata.
        write_zeros(&files[0], files[0].metadata()?.len(), SEGMENTS * SEGMENT_BYTES)?;
        files[0].sync_all()?;

        let mut segments = Vec::new();
        for start in (0..SEGMENTS).map(|index| index * SEGMENT_BYTES) {
            let mut header = [0; 64];
            files[0].read_exact_at(&mut header, start)?;
            let (sequence, salt) = parse_header(&header)?;
            let stale = if sequence == 0 { PAGE_BYTES } else { SEGMENT_BYTES };
            let holds = Hold::default();
            segments.push((sequence, Segment { start, salt, end: stale, stale, queued: Vec::new(), holds }));
        }
        segments.sort_by_key(|(sequence, _)| *sequence);
        let reclaiming = Mutex::new(segments.last().map_or(0, |(sequence, _)| *sequence) + 1);
        let used = segments.into_iter().map(|(_, segment)| segment).collect();
        let ring = Mutex::new(Ring { used, free: VecDeque::new() });
        Ok(Self { files, group: GroupSync::default(), ring, filling: Condvar::new(), reclaiming })
    }

    /// Shows every intact record from before [`Self::open`].
    pub fn replay(&self, mut visit: impl FnMut(Record<'_>) -> io::Result<()>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for segment in &self.ring.lock().used {
            bytes.resize((segment.end - PAGE_BYTES) as usize, 0);
            self.files[0].read_exact_at(&mut bytes, segment.start + PAGE_BYTES)?;
            let starts = memchr::memmem::find_iter(&bytes, &segment.salt);
            starts
                .filter_map(|at| Record::parse(&bytes[at + size_of::<Salt>()..]))
                .try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Writes records, which are durable after [`Self::sync`]. `None` if there is no room just now.
    pub fn append(&self, records: &[Record<'_>]) -> Option<Hold> {
        let length: u64 = records.iter().map(Record::length).sum();
        let (offset, salt, hold) = {
            let mut ring = self.ring.lock();
            if ring.used.back().is_none_or(|segment| segment.end + length > SEGMENT_BYTES) {
                self.filling.notify_one();
                let next = ring.free.pop_front_if(|segment| segment.end + length <= SEGMENT_BYTES)?;
                ring.used.push_back(next);
            }
            let segment = ring.used.back_mut()?;
            let queued =
                |record: &Record<'_>| if let Record::Queued(id, _) = record { Some(*id) } else { None };
            segment.queued.extend(records.iter().filter_map(queued));
            segment.end += length;
            (segment.start + segment.end - length, segment.salt, segment.holds.clone())
        };
        let mut bytes = Vec::with_capacity(length as usize);
        records.iter().for_each(|record| record.write(&salt, &mut bytes));
        self.files[0].write_all_at(&bytes, offset).ok().map(|()| hold)
    }

    /// After a failed flush nothing in the file can be trusted, so the program starts afresh.
    pub fn sync(&self) {
        if let Err(error) = self.group.sync(|lane| self.files[lane].sync_data()) {
            log::fatal(format_args!("cannot sync the queue's journal: {error}"));
        }
    }

    /// Waits, but not beyond `limit`, for the ring to be short of free segments, and then frees
    /// some. `secure` must make the files of the given messages, and all names, durable.
    pub fn make_room(
        &self,
        limit: Duration,
        secure: impl Fn(&[MessageId]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.filling.wait_while_for(&mut self.ring.lock(), |ring| ring.free.len() >= FREE_WANTED, limit);
        let mut sequence = self.reclaiming.lock();
        while self.ring.lock().free.len() < FREE_WANTED {
            self.reclaim_oldest(&mut sequence, &secure)?;
        }
        Ok(())
    }

    /// Reclaims all that was written before this call, and overwrites it with zeros.
    pub fn wipe(&self, secure: impl Fn(&[MessageId]) -> io::Result<()>) -> io::Result<()> {
        let mut sequence = self.reclaiming.lock();
        let used = self.ring.lock().used.len();
        for _ in 0..used {
            self.reclaim_oldest(&mut sequence, &secure)?;
        }
        // A segment is out of the ring while it is zeroed. Segments must be used in sequence, so
        // none goes back until those before it have.
        let mut free = {
            let mut ring = self.ring.lock();
            let clean = ring.free.iter().take_while(|segment| segment.stale == PAGE_BYTES).count();
            ring.free.split_off(clean)
        };
        let zeroed = free.iter_mut().try_for_each(|segment| {
            write_zeros(&self.files[0], segment.start + PAGE_BYTES, segment.start + segment.stale)?;
            segment.stale = PAGE_BYTES;
            Ok(())
        });
        self.ring.lock().free.append(&mut free);
        self.sync();
        zeroed
    }

    /// Oldest first, so that a `Queued` record never outlives its `Left`.
    fn reclaim_oldest(
        &self,
        sequence: &mut u64,
        secure: impl Fn(&[MessageId]) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(mut segment) = self.ring.lock().used.pop_front() else { return Ok(()) };
        while Arc::strong_count(&segment.holds.0) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        segment.stale = segment.stale.max(segment.end);
        segment.end = SEGMENT_BYTES;
        let renewed = secure(&segment.queued).and_then(|()| process::random()).and_then(|salt: Salt| {
            let header = [MAGIC, VERSION, &sequence.to_le_bytes(), &salt].concat();
            self.files[0].write_all_at(&header, segment.start).map(|()| salt)
        });
        match renewed {
            Ok(salt) => segment.salt = salt,
            Err(error) => {
                self.ring.lock().used.push_front(segment);
                return Err(error);
            }
        }
        self.sync();
        *sequence += 1;
        segment.end = PAGE_BYTES;
        segment.queued.clear();
        self.ring.lock().free.push_back(segment);
        Ok(())
    }
}

/// A segment that was never used has sequence number 0.
fn parse_header(header: &[u8]) -> io::Result<(u64, Salt)> {
    let Some(rest) = header.strip_prefix(MAGIC) else { return Ok((0, Salt::default())) };
    let fields = rest.strip_prefix(VERSION).and_then(|rest| rest.split_first_chunk());
    let parsed =
        fields.and_then(|(sequence, rest)| Some((u64::from_le_bytes(*sequence), *rest.first_chunk()?)));
    parsed.ok_or_else(|| damaged("the queue's journal is from a later release"))
}

/// A page at a time: larger writes get larger units of cache, which every later flush would pay for.
fn write_zeros(file: &File, from: u64, to: u64) -> io::Result<()> {
    let zeros = [0; PAGE_BYTES as usize];
    (from..to)
        .step_by(zeros.len())
        .try_for_each(|at| file.write_all_at(&zeros[..PAGE_BYTES.min(to - at) as usize], at))
}

/// After the salt: a checksum of the rest, the length of the file, the kind, the id and the file.
impl<'a> Record<'a> {
    fn parts(&self) -> (u8, MessageId, &'a [u8]) {
        match *self {
            Self::Queued(id, file) => (QUEUED, id, file),
            Self::Left(id) => (LEFT, id, &[]),
        }
    }

    fn length(&self) -> u64 {
        (size_of::<Salt>() + 4 + 4 + 1 + 8 + self.parts().2.len()) as u64
    }

    fn write(&self, salt: &Salt, out: &mut Vec<u8>) {
        let (kind, id, file) = self.parts();
        let checked = [&(file.len() as u32).to_le_bytes()[..], &[kind], &id.0.to_le_bytes(), file];
        let mut hasher = crc32fast::Hasher::new();
        checked.iter().for_each(|part| hasher.update(part));
        [&salt[..], &hasher.finalize().to_le_bytes()]
            .iter()
            .chain(&checked)
            .for_each(|part| out.extend(*part));
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (checksum, checked) = bytes.split_first_chunk()?;
        let (length, rest) = checked.split_first_chunk()?;
        let (kind, rest) = rest.split_first()?;
        let (id, rest) = rest.split_first_chunk()?;
        let (file, after) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if crc32fast::hash(&checked[..checked.len() - after.len()]) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let id = MessageId(u64::from_le_bytes(*id));
        Some(if *kind == QUEUED { Self::Queued(id, file) } else { Self::Left(id) })
    }
}
