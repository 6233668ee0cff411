//! Descriptors that cross from one process to another.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags};

/// Lists what a program inherits, as `name=number,name=number`.
pub const VARIABLE: &str = "NEXTMAIL_FDS";

/// The named descriptors that the supervisor gave this program.
pub struct Inherited(Vec<(String, OwnedFd)>);

impl Inherited {
    pub fn claim() -> io::Result<Self> {
        static CLAIMED: AtomicBool = AtomicBool::new(false);
        let unsupervised = || io::Error::other("this program is started by `nextmail run`, not by hand");
        let list = std::env::var(VARIABLE).map_err(|_| unsupervised())?;
        assert!(!CLAIMED.swap(true, Ordering::Relaxed), "descriptors are claimed once");
        let mut claimed: Vec<(String, OwnedFd)> = Vec::new();
        for entry in list.split_terminator(',') {
            let (name, number) = entry.split_once('=').ok_or_else(unsupervised)?;
            let number: RawFd = number.parse().map_err(|_| unsupervised())?;
            // Everything that this process opens itself is close-on-exec, as is what was just claimed.
            // SAFETY: F_GETFD touches no memory, and fails on a closed descriptor.
            if number < 3 || unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
                return Err(unsupervised());
            }
            // SAFETY: it is open and was inherited, so nothing else here owns it.
            let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
            fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            claimed.push((name.to_owned(), descriptor));
        }
        Ok(Self(claimed))
    }

    pub fn all<T: From<OwnedFd>>(&mut self, name: &str) -> Vec<T> {
        self.0.extract_if(.., |(found, _)| found == name).map(|(_, descriptor)| descriptor.into()).collect()
    }

    pub fn one<T: From<OwnedFd>>(&mut self, name: &str) -> io::Result<T> {
        self.all(name).pop().ok_or_else(|| io::Error::other(format!("no {name} socket was inherited")))
    }
}

/// Sends some of `bytes` with a descriptor attached, and returns how many.
pub fn send(stream: &UnixStream, bytes: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<usize> {
    let rights = [descriptor.as_raw_fd()];
    let attached = [ControlMessage::ScmRights(&rights)];
    Ok(socket::sendmsg::<()>(stream.as_raw_fd(), &[IoSlice::new(bytes)], &attached, MsgFlags::empty(), None)?)
}

/// Reads into `buffer`, with the first descriptor attached to those bytes. Any others are closed.
pub fn receive(stream: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    // Room for the most that a kernel attaches: what does not fit could not be closed.
    let mut space = nix::cmsg_space!([RawFd; 256]);
    let mut slices = [IoSliceMut::new(buffer)];
    let message =
        socket::recvmsg::<()>(stream.as_raw_fd(), &mut slices, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut descriptors = Vec::new();
    for attached in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(numbers) = attached {
            // SAFETY: the kernel has just made these for us.
            descriptors.extend(numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
        }
    }
    Ok((message.bytes, descriptors.into_iter().next()))
}

/// Whether a read would return at once, with bytes, the end or an error.
pub fn is_readable(descriptor: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], 0u8) != Ok(0)
}

/// The user at the other end of a Unix socket.
pub fn peer_uid(stream: &impl AsFd) -> io::Result<u32> {
    #[cfg(target_os = "linux")]
    return Ok(socket::getsockopt(stream, socket::sockopt::PeerCredentials)?.uid());
    #[cfg(not(target_os = "linux"))]
    return Ok(nix::unistd::getpeereid(stream)?.0.as_raw());
}

/// Keeps whatever our parent left open from reaching our children.
pub fn hide_inherited() -> io::Result<()> {
    for entry in std::fs::read_dir("/dev/fd")? {
        if let Some(number @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) {
            // SAFETY: F_SETFD touches no memory and closes nothing.
            unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Allows as many open descriptors as the hard limit does.
pub fn raise_limit() -> io::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}
