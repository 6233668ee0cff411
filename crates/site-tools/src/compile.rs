//! What `qmail-newu` and `qmail-newmrh` share.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cdb2::CDBMake;
use nextmail_oneshot::Failure;
use nextmail_system::disk;

pub fn missing(source: &Path) -> Failure {
    Failure::temporary(format_args!("{} does not exist", source.display()))
}

/// Replaces a cdb file all at once and durably. Runs that overlap each have a draft of their own.
pub fn replace(
    directory: &Path,
    name: &str,
    fill: impl FnOnce(&mut CDBMake) -> io::Result<()>,
) -> Result<u8, Failure> {
    let path = directory.join(name);
    let write = || {
        let draft = tempfile::Builder::new().prefix(name).suffix(".tmp").tempfile_in(directory)?;
        let mut table = CDBMake::new(draft.as_file().try_clone()?)?;
        fill(&mut table)?;
        table.finish()?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        disk::sync_directory(directory)
    };
    write()
        .map(|()| 0)
        .map_err(|error| Failure::temporary(format_args!("cannot write {}: {error}", path.display())))
}
