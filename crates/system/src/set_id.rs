//! The privilege of a set-id program.

use std::io;

use nix::unistd::{self, Gid, Uid};

/// While it exists, the process acts as its caller.
pub struct SetId {
    uid: Uid,
    gid: Gid,
}

impl SetId {
    pub fn suspend() -> io::Result<Self> {
        let privilege = Self { uid: unistd::geteuid(), gid: unistd::getegid() };
        unistd::setegid(unistd::getgid())?;
        unistd::seteuid(unistd::getuid())?;
        Ok(privilege)
    }

    pub fn resume(self) -> io::Result<()> {
        unistd::setegid(self.gid)?;
        Ok(unistd::seteuid(self.uid)?)
    }

    pub fn give_up(self) -> io::Result<()> {
        let (uid, gid) = (unistd::getuid(), unistd::getgid());
        unistd::setresgid(gid, gid, gid)?;
        Ok(unistd::setresuid(uid, uid, uid)?)
    }
}
