//! A site's program and its pipes, which are waited for only so long.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use nextmail_system::process;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// How often the time is looked at.
const LOOK_MILLISECONDS: u8 = 50;

/// Each write may wait for `limit`.
pub struct LimitedPipe {
    pipe: PipeWriter,
    limit: Duration,
}

/// The leader of a process group. Dropping it waits for it, or kills the group.
pub struct LimitedChild {
    pub child: Child,
    pub limit: Duration,
}

fn wait_a_little(watched: &mut [PollFd<'_>], start: Instant, limit: Duration) -> io::Result<()> {
    match poll(watched, LOOK_MILLISECONDS) {
        Ok(0) if start.elapsed() >= limit => {
            Err(io::Error::new(io::ErrorKind::TimedOut, "the queue program took too long"))
        }
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl LimitedPipe {
    pub fn new(pipe: PipeWriter, limit: Duration) -> io::Result<Self> {
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { pipe, limit })
    }
}

impl Write for LimitedPipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match self.pipe.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    // Having waited in vain once, it does not wait again.
                    let waited = wait_a_little(
                        &mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLOUT)],
                        start,
                        self.limit,
                    );
                    waited.inspect_err(|_| self.limit = Duration::ZERO)?;
                }
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LimitedChild {
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        if let Some(status) = self.child.try_wait()? {
            return Ok(status);
        }
        let (start, exit) = (Instant::now(), process::exit_notice(&self.child));
        loop {
            let mut watched: Vec<_> =
                exit.iter().map(|exit| PollFd::new(exit.as_fd(), PollFlags::POLLIN)).collect();
            let waited = wait_a_little(&mut watched, start, self.limit);
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            if let Err(error) = waited {
                self.limit = Duration::ZERO;
                killpg(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGKILL)?;
                self.child.wait()?;
                return Err(error);
            }
        }
    }
}

impl Drop for LimitedChild {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
