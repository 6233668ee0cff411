//! The queue's directories, as its manager and the admin see them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use nextmail_mail::MessageId;
use nextmail_system::{Ids, disk};

use crate::{Entry, Event, Progress, Reader, progress};

pub(crate) const NEW: &str = "new";
pub(crate) const TMP: &str = "tmp";
pub(crate) const JOURNAL: &str = "journal";
const PROGRESS: &str = "progress";

pub struct Queue {
    root: PathBuf,
    messages: PathBuf,
    progress: PathBuf,
}

impl Queue {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self { messages: root.join(NEW), progress: root.join(PROGRESS), root }
    }

    /// Each directory, with its owner and mode.
    pub fn directories(&self, writer: Ids, manager: Ids) -> [(PathBuf, Ids, u32); 5] {
        [
            (self.root.clone(), writer, 0o750),
            (self.root.join(TMP), writer, 0o700),
            (self.messages.clone(), writer, 0o750),
            (self.root.join("cur"), writer, 0o750),
            (self.progress.clone(), manager, 0o750),
        ]
    }

    pub fn progress_directory(&self) -> &Path {
        &self.progress
    }

    /// In no order.
    pub fn ids(&self) -> io::Result<Vec<MessageId>> {
        ids_in(&self.messages)
    }

    pub fn ids_with_progress(&self) -> io::Result<Vec<MessageId>> {
        ids_in(&self.progress)
    }

    pub fn message_path(&self, id: MessageId) -> PathBuf {
        self.messages.join(id.to_string())
    }

    fn progress_path(&self, id: MessageId) -> PathBuf {
        self.progress.join(id.to_string())
    }

    /// `None` if the message has left.
    pub fn load(&self, id: MessageId) -> io::Result<Option<(Entry, Progress)>> {
        let path = self.message_path(id);
        let entry = match File::open(&path).and_then(|file| Entry::read(&file, id)) {
            // The file may have been put to a new use while we were reading it.
            Err(_) if matches!(path.try_exists(), Ok(false)) => return Ok(None),
            read => read?,
        };
        let progress = self.progress(id, entry.envelope.recipients.len())?;
        Ok(Some((entry, progress)))
    }

    /// It can tell even when the message file is damaged.
    pub fn is_deleted(&self, id: MessageId) -> bool {
        self.progress(id, 0).is_ok_and(|progress| progress.deleted)
    }

    fn progress(&self, id: MessageId, recipients: usize) -> io::Result<Progress> {
        let mut progress = Progress::new(recipients);
        match fs::read(self.progress_path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => progress.replay(&file?)?,
        }
        Ok(progress)
    }

    pub fn content(&self, entry: &Entry) -> io::Result<Reader> {
        Ok(Reader::new(File::open(self.message_path(entry.id))?, entry))
    }

    /// Appends events. They are durable once the returned file and [`Self::sync_progress`] are synced.
    /// `due` is kept as the file's time, so that a restart need not open it; without it, that is now.
    pub fn record(&self, id: MessageId, events: &[Event], due: Option<u64>) -> io::Result<File> {
        let mut file = File::options().append(true).create(true).mode(0o600).open(self.progress_path(id))?;
        let is_first = file.metadata()?.len() == 0;
        if is_first {
            file.set_permissions(fs::Permissions::from_mode(0o640))?;
        }
        file.write_all(&progress::encode(events, is_first))?;
        if let Some(due) = due {
            file.set_modified(UNIX_EPOCH + Duration::from_secs(due))?;
        }
        Ok(file)
    }

    pub fn sync_progress(&self) -> io::Result<()> {
        disk::sync_directory(&self.progress)
    }

    /// When a message with a progress file next needs a look.
    pub fn due_hint(&self, id: MessageId) -> u64 {
        self.progress_path(id).metadata().map_or(0, |file| file.mtime().max(0).cast_unsigned())
    }

    /// Only for a message that has durably left. A file that stays is found at the next start.
    pub fn forget(&self, id: MessageId) {
        let _ = fs::remove_file(self.progress_path(id));
    }
}

fn ids_in(directory: &Path) -> io::Result<Vec<MessageId>> {
    let id = |file: fs::DirEntry| file.file_name().to_str()?.parse().ok();
    fs::read_dir(directory)?.filter_map(|file| file.map(id).transpose()).collect()
}
