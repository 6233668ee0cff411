//! The content of each control file when it last made sense. A daemon keeps it in a nameless file
//! that the supervisor holds, so that it outlives a restart.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nextmail_system::descriptors::Inherited;
use parking_lot::Mutex;

/// The name under which the supervisor passes that file.
pub const LAST_GOOD: &str = "last-good";

/// `None` for a file that was absent.
type Contents = HashMap<PathBuf, Option<Vec<u8>>>;

static KNOWN: Mutex<Option<(Contents, Option<File>)>> = Mutex::new(None);

/// Takes what the supervisor has passed to a daemon, and returns its sockets. Call it before any
/// settings are read; a program that does not call it remembers nothing.
pub fn inherit() -> io::Result<Inherited> {
    let mut inherited = Inherited::claim()?;
    let file = inherited.all::<File>(LAST_GOOD).pop();
    let mut bytes = Vec::new();
    if let Some(file) = &file {
        bytes.resize(file.metadata()?.len() as usize, 0);
        file.read_exact_at(&mut bytes, 0)?;
    }
    *KNOWN.lock() = Some((postcard::from_bytes(&bytes).unwrap_or_default(), file));
    Ok(inherited)
}

pub(crate) fn get(path: &Path) -> Option<Option<Vec<u8>>> {
    KNOWN.lock().as_ref()?.0.get(path).cloned()
}

pub(crate) fn set(path: PathBuf, content: Option<Vec<u8>>) {
    if let Some((contents, file)) =
        KNOWN.lock().as_mut().filter(|(contents, _)| contents.get(&path) != Some(&content))
    {
        contents.insert(path, content);
        if let (Some(file), Ok(bytes)) = (file, postcard::to_stdvec(contents)) {
            // Emptied first, so that a write that is cut short leaves nothing that can be read.
            let _ = file.set_len(0).and_then(|()| file.write_all_at(&bytes, 0));
        }
    }
}

#[cfg(test)]
pub(crate) fn keep_in_memory() {
    KNOWN.lock().get_or_insert_default();
}
