//! Noticing that files have changed.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What a path named when it was looked at. Two stamps differ if the file was replaced or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
    }
}

/// Tells, in one system call, whether anything in a directory has been touched.
pub struct DirectoryWatch {
    #[cfg(target_os = "linux")]
    events: Option<nix::sys::inotify::Inotify>,
}

impl DirectoryWatch {
    #[cfg(target_os = "linux")]
    pub fn new(path: &Path) -> Self {
        use nix::sys::inotify::{AddWatchFlags as On, InitFlags, Inotify};
        let changes = On::IN_MODIFY | On::IN_ATTRIB | On::IN_MOVE | On::IN_CREATE | On::IN_DELETE;
        let events = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        Self { events: events.filter(|events| events.add_watch(path, changes).is_ok()) }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn new(_: &Path) -> Self {
        Self {}
    }

    /// False only if nothing has happened since the last call.
    pub fn may_have_changed(&self) -> bool {
        #[cfg(target_os = "linux")]
        if let Some(events) = &self.events {
            return std::iter::from_fn(|| events.read_events().ok()).count() > 0;
        }
        true
    }
}
