//! Compiled tables, which other programs replace by renaming.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nextmail_system::watch::Stamp;
use parking_lot::Mutex;

/// A cdb file that may be absent, and is reopened when it is replaced.
pub struct Cdb {
    path: PathBuf,
    open: Mutex<Option<(Stamp, Option<Arc<cdb2::CDB>>)>>,
}

impl Cdb {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), open: Mutex::default() }
    }

    /// The table as it is now, or `None` if there is no such file.
    pub fn current(&self) -> io::Result<Option<Arc<cdb2::CDB>>> {
        let stamp = Stamp::of(&self.path);
        let mut open = self.open.lock();
        if let Some((known, table)) = &*open
            && *known == stamp
        {
            return Ok(table.clone());
        }
        let table = match cdb2::CDB::open(&self.path) {
            Ok(table) => Some(table.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                return Err(io::Error::new(error.kind(), format!("{}: {error}", self.path.display())));
            }
        };
        *open = Some((stamp, table.clone()));
        Ok(table)
    }
}
