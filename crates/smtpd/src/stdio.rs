//! Descriptors 0 and 1 as one stream. They may be a socket, pipes or files, and are shared with other
//! processes, so they are left in blocking mode and used only when they are ready.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, Shutdown, sockopt};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

pub struct Stdio {
    input: File,
    output: File,
    /// Only to wait on. They are `None` for a file, which is always ready.
    input_watch: Option<Receiver>,
    output_watch: Option<Sender>,
}

/// Moves the client out of reach of the log and of the programs that we start, and returns its input
/// and output. Standard output, where the log goes, then leads to standard error or nowhere.
pub fn take_client(keeps_log: bool) -> io::Result<(File, File)> {
    let copy = |descriptor: BorrowedFd<'_>| descriptor.try_clone_to_owned().map(File::from);
    let (input, output) = (copy(io::stdin().as_fd())?, copy(io::stdout().as_fd())?);
    let (errors, null) =
        (copy(io::stderr().as_fd())?, File::options().read(true).write(true).open("/dev/null")?);
    let identity = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    // As it is under inetd.
    if [&input, &output].into_iter().any(|end| identity(end) == identity(&errors)) {
        dup2_stderr(&null)?;
    }
    dup2_stdin(&null)?;
    if keeps_log { dup2_stdout(io::stderr()) } else { dup2_stdout(&null) }?;
    Ok((input, output))
}

impl Stdio {
    pub fn new(input: File, output: File) -> Self {
        // Replies are gathered before they are written. This fails on anything but TCP.
        let _ = socket::setsockopt(&output, sockopt::TcpNoDelay, &true);
        let input_watch = input.try_clone().and_then(Receiver::from_file_unchecked).ok();
        let output_watch = output.try_clone().and_then(Sender::from_file_unchecked).ok();
        Self { input, output, input_watch, output_watch }
    }
}

fn check_ready(file: &File, wanted: PollFlags) -> io::Result<()> {
    match poll(&mut [PollFd::new(file.as_fd(), wanted)], 0u8)? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

impl AsyncRead for Stdio {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut read =
            || (&self.input).read(buffer.initialize_unfilled()).map(|amount| buffer.advance(amount));
        let Some(watch) = &self.input_watch else { return Poll::Ready(read()) };
        loop {
            ready!(watch.poll_read_ready(context))?;
            match watch.try_io(|| check_ready(&self.input, PollFlags::POLLIN).and_then(|()| read())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return Poll::Ready(done),
            }
        }
    }
}

impl AsyncWrite for Stdio {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // A descriptor that is ready takes this much without blocking.
        let write = || (&self.output).write(&bytes[..bytes.len().min(nix::libc::PIPE_BUF)]);
        let Some(watch) = &self.output_watch else { return Poll::Ready(write()) };
        loop {
            ready!(watch.poll_write_ready(context))?;
            match watch.try_io(|| check_ready(&self.output, PollFlags::POLLOUT).and_then(|()| write())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return Poll::Ready(done),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(socket::shutdown(self.output.as_raw_fd(), Shutdown::Write).map_err(io::Error::from))
    }
}
