//! A blocking connection to another program.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nextmail_system::descriptors;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frame;
use crate::pool::Idle;

pub struct Link {
    stream: BufReader<UnixStream>,
    buffer: Vec<u8>,
    limit: usize,
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream: BufReader::with_capacity(16 << 10, stream),
            buffer: Vec::new(),
            limit: frame::DEFAULT_LIMIT,
        }
    }

    pub fn connect(socket: impl AsRef<Path>, timeout: Duration) -> io::Result<Self> {
        Self::new(UnixStream::connect(socket)?).with_timeout(timeout)
    }

    /// Limits each wait for the other side.
    pub fn with_timeout(self, timeout: Duration) -> io::Result<Self> {
        self.stream().set_read_timeout(Some(timeout))?;
        self.stream().set_write_timeout(Some(timeout))?;
        Ok(self)
    }

    /// Sets the longest frame to accept.
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    pub fn stream(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        frame::encode(&mut self.buffer, value)?;
        self.stream().write_all(&self.buffer)
    }

    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> io::Result<T> {
        let mut header = [0; frame::HEADER];
        self.stream.read_exact(&mut header)?;
        frame::expect(&mut self.buffer, header, self.limit)?;
        self.stream.read_exact(&mut self.buffer)?;
        frame::decode(&self.buffer)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> io::Result<T> {
        self.send(request)?;
        self.receive()
    }

    pub fn send_with(&mut self, value: &impl Serialize, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        frame::encode(&mut self.buffer, value)?;
        let sent = descriptors::send(self.stream(), &self.buffer, descriptor)?;
        self.stream().write_all(&self.buffer[sent..])
    }

    /// Reads past the buffer, which would lose the descriptor: no earlier frame may be unread.
    pub fn receive_with<T: DeserializeOwned>(&mut self) -> io::Result<(T, Option<OwnedFd>)> {
        let mut stream = self.stream.get_ref();
        let mut header = [0; frame::HEADER];
        let (received, descriptor) = loop {
            match descriptors::receive(stream, &mut header) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        stream.read_exact(&mut header[received..])?;
        frame::expect(&mut self.buffer, header, self.limit)?;
        stream.read_exact(&mut self.buffer)?;
        Ok((frame::decode(&self.buffer)?, descriptor))
    }

    /// Whether `error` means that the other side has gone, rather than that it is slow or confused.
    pub fn is_closed(error: &io::Error) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
    }
}

impl Idle for Link {
    fn is_open(&self) -> bool {
        !descriptors::is_readable(self.stream())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_or_foreign_frame_is_refused_from_its_header() {
        for header in [[1, 255, 255, 255, 255], [9, 1, 0, 0, 0]] {
            let (mut near, far) = UnixStream::pair().unwrap();
            near.write_all(&header).unwrap();
            assert_eq!(Link::new(far).receive::<u8>().unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }
}
