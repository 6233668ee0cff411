//! Adding one message while no [`crate::Writer`] is running. It takes no lock, so a slow caller
//! cannot keep one from starting.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nextmail_mail::{Envelope, MessageId, Origin};
use nextmail_system::{clock, disk};

use crate::entry::Tally;
use crate::store::{NEW, TMP};

/// As in any Maildir, a file that has lain in `tmp/` for this long was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(36 * 3600);

/// Dropping it leaves nothing.
pub struct Deposit {
    pub id: MessageId,
    pub born: u64,
    root: PathBuf,
    file: BufWriter<File>,
    tally: Tally,
}

impl Deposit {
    pub fn begin(root: &Path) -> io::Result<Self> {
        let now = clock::since_epoch();
        (now.as_micros() as u64..)
            .map(|id| Self::begin_as(root, MessageId(id), now.as_secs()))
            .find(|begun| !begun.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists))
            .expect("ids do not run out")
    }

    /// For a message that has been waiting in another queue. Fails if the id is being deposited.
    pub fn begin_as(root: &Path, id: MessageId, born: u64) -> io::Result<Self> {
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(root.join(TMP).join(id.to_string()))?;
        let deposit = Self {
            id,
            born,
            root: root.into(),
            file: BufWriter::with_capacity(64 << 10, file),
            tally: Tally::default(),
        };
        deposit.file.get_ref().set_permissions(fs::Permissions::from_mode(0o640))?;
        Ok(deposit)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.tally.add(bytes);
        self.file.write_all(bytes)
    }

    /// What has been written so far.
    pub fn content(&mut self) -> io::Result<impl Read + use<>> {
        self.file.flush()?;
        File::open(self.draft_path())
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        disk::free_bytes(self.file.get_ref())
    }

    /// On success the message is in the queue, and a power cut cannot take it out.
    pub fn commit(mut self, uid: u32, origin: Origin, envelope: Envelope) -> io::Result<()> {
        let mut trailer = Vec::new();
        self.tally.entry(self.id, self.born, uid, origin, envelope).write_trailer(&mut trailer);
        self.file.write_all(&trailer)?;
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        let (tmp, new) =
            (disk::open_directory(&self.root.join(TMP))?, disk::open_directory(&self.root.join(NEW))?);
        disk::move_without_replacing(&tmp, &self.id.to_string(), &new, &self.id.to_string())?;
        new.sync_all()
    }

    fn draft_path(&self) -> PathBuf {
        self.root.join(TMP).join(self.id.to_string())
    }

    pub(crate) fn remove_if_abandoned(file: &fs::DirEntry) {
        let age = file.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > ABANDONED_AFTER) {
            let _ = fs::remove_file(file.path());
        }
    }
}

impl Drop for Deposit {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.draft_path());
    }
}
