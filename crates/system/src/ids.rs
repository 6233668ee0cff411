//! Changing who a process is.

use std::io::{self, Read, Write};
use std::{fmt, panic};

use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Gid, Uid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A user and its one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub fn current() -> Self {
        Self { uid: unistd::geteuid().as_raw(), gid: unistd::getegid().as_raw() }
    }

    pub fn is_root(self) -> bool {
        self.uid == 0
    }

    /// Becomes this user for good. Without root, that works only for the user we already are.
    pub fn assume(self) -> io::Result<()> {
        let current = Self::current();
        if !current.is_root() && current.uid == self.uid {
            return Ok(());
        }
        // To the kernel, -1 means "leave unchanged".
        if self.uid == u32::MAX || self.gid == u32::MAX {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        unistd::setgroups(&[Gid::from_raw(self.gid)])?;
        unistd::setgid(Gid::from_raw(self.gid))?;
        unistd::setuid(Uid::from_raw(self.uid))?;
        Ok(())
    }

    /// Does `work` in a child that is this user, and returns its result.
    /// The caller must have only one thread.
    pub fn run<T: Serialize + DeserializeOwned>(self, work: impl FnOnce() -> T) -> io::Result<T> {
        let (mut reader, mut writer) = io::pipe()?;
        // SAFETY: the caller has one thread, so the child inherits no lock that another holds.
        match unsafe { unistd::fork() }? {
            ForkResult::Child => {
                let written = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                    let result = self.assume().map(|()| work()).map_err(|error| error.to_string());
                    postcard::to_stdvec(&result).is_ok_and(|bytes| writer.write_all(&bytes).is_ok())
                }));
                // SAFETY: `_exit` only ends the process, and skips the parent's destructors.
                unsafe { libc::_exit(i32::from(!matches!(written, Ok(true)))) }
            }
            ForkResult::Parent { child } => {
                drop(writer);
                let mut bytes = Vec::new();
                reader.read_to_end(&mut bytes)?;
                waitpid(child, None)?;
                postcard::from_bytes::<Result<T, String>>(&bytes)
                    .map_err(|_| io::Error::other(format!("the process running as {self} died")))?
                    .map_err(|error| io::Error::other(format!("cannot become {self}: {error}")))
            }
        }
    }
}

impl fmt::Display for Ids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uid, self.gid)
    }
}
