//! A program gives up, for good, all that it does not need: files by Landlock, calls by seccomp.
//! No confined program can start another.

use std::io;

#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod syscalls;

/// Paths may be relative to the working directory. Missing ones are passed over.
pub struct Sandbox<'a> {
    pub read: &'a [&'a str],
    pub write: &'a [&'a str],
    /// Whether it may make network sockets. Unix sockets and inherited ones always work.
    pub network: bool,
}

impl Sandbox<'_> {
    /// Confines the calling thread and those that it starts, so call it first.
    pub fn enter(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        {
            files::restrict(self).map_err(io::Error::other)?;
            syscalls::restrict(self.network).map_err(io::Error::other)?;
        }
        Ok(())
    }
}

/// What this kernel cannot do, if anything.
pub fn shortfall() -> Option<&'static str> {
    #[cfg(target_os = "linux")]
    return match (files::is_supported(), syscalls::is_supported()) {
        (true, true) => None,
        (false, true) => Some("this kernel lacks Landlock 2 (Linux 5.19), so only UIDs guard files"),
        (_, false) => Some("this kernel lacks seccomp filters, so system calls are not restricted"),
    };
    #[cfg(not(target_os = "linux"))]
    return Some("this system has no Landlock or seccomp, so only UIDs keep the programs apart");
}
