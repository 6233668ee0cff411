//! A connection to another program, for the network daemons. The caller sets deadlines.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::frame;
use crate::pool::Idle;

pub struct AsyncLink {
    stream: BufReader<UnixStream>,
    buffer: Vec<u8>,
}

impl AsyncLink {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), buffer: Vec::new() }
    }

    pub async fn connect(socket: &str) -> io::Result<Self> {
        Ok(Self::new(UnixStream::connect(socket).await?))
    }

    pub async fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        frame::encode(&mut self.buffer, value)?;
        self.stream.write_all(&self.buffer).await
    }

    pub async fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> io::Result<T> {
        let mut header = [0; frame::HEADER];
        self.stream.read_exact(&mut header).await?;
        frame::expect(&mut self.buffer, header, frame::DEFAULT_LIMIT)?;
        self.stream.read_exact(&mut self.buffer).await?;
        frame::decode(&self.buffer)
    }

    pub async fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> io::Result<T> {
        self.send(request).await?;
        self.receive().await
    }
}

impl Idle for AsyncLink {
    fn is_open(&self) -> bool {
        matches!(self.stream.get_ref().try_read(&mut [0]), Err(error) if error.kind() == io::ErrorKind::WouldBlock)
    }
}
