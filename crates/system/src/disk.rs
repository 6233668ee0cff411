//! Writes that survive a power cut.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

/// Syncing a file does not make its name durable; this does.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    open_directory(if path.as_os_str().is_empty() { Path::new(".") } else { path })?.sync_all()
}

pub fn open_directory(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)
}

/// An empty file with no name, in memory where the system has such a thing.
pub fn nameless_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(nix::sys::memfd::memfd_create("nextmail", nix::sys::memfd::MFdFlags::MFD_CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    return nix::unistd::mkstemp("/tmp/nextmail.XXXXXX")
        .map_err(io::Error::from)
        .and_then(|(file, path)| fs::remove_file(path).map(|()| file.into()));
}

/// For reading a file that a user could have replaced with a FIFO.
pub fn open_without_waiting(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

pub fn is_script(path: &Path) -> bool {
    let mut start = [0; 2];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
}

/// Asks for a file to be written out, without waiting. It promises nothing.
pub fn start_writing(file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: plain integers, and an open descriptor.
    unsafe {
        libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(file), 0, 0, libc::SYNC_FILE_RANGE_WRITE);
    }
}

/// Gives `path` this content and mode, all at once and durably.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let written = (|| {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(content)?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&draft, path)
    })();
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written?;
    sync_directory(path.parent().unwrap_or(Path::new(".")))
}

/// Moves a file between open directories, and fails if the new name is taken.
pub fn move_without_replacing(from: &impl AsFd, old: &str, to: &impl AsFd, new: &str) -> io::Result<()> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    match nix::fcntl::renameat2(from, old, to, new, nix::fcntl::RenameFlags::RENAME_NOREPLACE) {
        // NFS and some others lack the flag.
        Err(Errno::EINVAL) => {}
        moved => return Ok(moved?),
    }
    linkat(from, old, to, new, AtFlags::empty())?;
    Ok(unlinkat(from, old, UnlinkatFlags::NoRemoveDir)?)
}

/// Bytes that an ordinary user can still write to the file system of `file`.
pub fn free_bytes(file: &impl AsFd) -> io::Result<u64> {
    let space = nix::sys::statvfs::fstatvfs(file)?;
    Ok((space.blocks_available() as u64).saturating_mul(space.fragment_size() as u64))
}

/// Whether a write failed for want of room.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
