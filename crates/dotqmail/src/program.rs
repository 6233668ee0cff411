//! Running one `|command` line.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_mail::Outcome;
use nextmail_system::{descriptors, process};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::as_path;

/// Past this much output a program is read slowly, so that a flood costs little.
const FLOOD_BYTES: usize = 1 << 20;

/// How often to look at a program on systems that cannot tell us when it ends.
const LOOK_MILLISECONDS: u8 = 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: BString,
    pub home: BString,
    pub variables: Vec<(String, BString)>,
    pub time_limit: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub ending: Ending,
    /// Its standard output and error together; only the start and the end, if there was much.
    /// `None` if they were our own.
    pub output: Option<BString>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Ending {
    Exit(i32),
    Signal,
    TimedOut,
}

impl Program {
    /// The delivery ends with the shell; what that left in the background is not waited for.
    pub fn run(&self, message: File) -> io::Result<Finished> {
        let (pipe, output) = io::pipe()?;
        let child = self.shell(message).stdout(output.try_clone()?).stderr(output).spawn()?;
        Finished::wait_for(child, Some(pipe), self.time_limit)
    }

    /// The program writes straight to our standard output and error.
    pub fn run_attached(&self, message: File) -> io::Result<Finished> {
        Ok(Finished {
            output: None,
            ..Finished::wait_for(self.shell(message).spawn()?, None, self.time_limit)?
        })
    }

    fn shell(&self, message: File) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(as_path(&self.command))
            .current_dir(as_path(&self.home))
            .env_remove(descriptors::VARIABLE)
            .env_remove("DEFAULT")
            .envs(self.variables.iter().map(|(name, value)| (name, as_path(value))))
            .stdin(message)
            .process_group(0);
        shell
    }
}

impl Finished {
    /// `child` leads a process group, which is killed at the limit.
    pub fn wait_for(mut child: Child, pipe: Option<PipeReader>, time_limit: Duration) -> io::Result<Self> {
        let mut output = Output { pipe, kept: BString::default(), total: 0 };
        let ending = Self::watch(&mut child, &mut output, time_limit);
        if !matches!(ending, Ok(Ending::Exit(_) | Ending::Signal)) {
            let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
            child.wait()?;
        }
        Ok(Finished { ending: ending?, output: Some(output.kept) })
    }

    fn watch(child: &mut Child, output: &mut Output, time_limit: Duration) -> io::Result<Ending> {
        let (start, exit) = (Instant::now(), process::exit_notice(child));
        while start.elapsed() < time_limit {
            let watched = [output.pipe.as_ref().map(AsFd::as_fd), exit.as_ref().map(AsFd::as_fd)];
            let mut watched: Vec<_> =
                watched.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            match poll(&mut watched, if exit.is_some() { u8::MAX } else { LOOK_MILLISECONDS }) {
                Err(Errno::EINTR) => {}
                waited => _ = waited?,
            }
            // Asked first: all that it wrote before it ended is then in the pipe.
            let status = child.try_wait()?;
            output.read_waiting()?;
            if let Some(status) = status {
                return Ok(status.code().map_or(Ending::Signal, Ending::Exit));
            }
        }
        Ok(Ending::TimedOut)
    }
}

struct Output {
    pipe: Option<PipeReader>,
    kept: BString,
    total: usize,
}

impl Output {
    fn read_waiting(&mut self) -> io::Result<()> {
        let Some(pipe) = self.pipe.as_mut().filter(descriptors::is_readable) else {
            return Ok(());
        };
        // As large as a pipe, so that one read empties it.
        let mut buffer = [0; 64 << 10];
        let amount = pipe.read(&mut buffer)?;
        if amount == 0 {
            self.pipe = None;
        }
        self.kept.extend_from_slice(&buffer[..amount]);
        if let Some(excess) = self.kept.len().checked_sub(2 * Outcome::MAX_TEXT) {
            self.kept.drain(Outcome::MAX_TEXT..Outcome::MAX_TEXT + excess);
        }
        self.total += amount;
        if self.total > FLOOD_BYTES {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}
