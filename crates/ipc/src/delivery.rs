//! Handing a message to `local-deliver` or `remote-send`.
//!
//! Neither ever holds a queue file. The first chunk comes with the job, and the receiver asks for
//! any other by its offset, as often as it likes, before it reports.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::time::Duration;

use bstr::{BStr, ByteSlice};
use nextmail_mail::{Envelope, Outcome, Verdict};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Link;
use crate::mailbox::Permit;

pub const CHUNK_BYTES: usize = 128 << 10;

/// The most recipients in a [`RemoteJob`]; every server must take this many (RFC 5321 §4.5.3.1.8).
pub const MOST_RECIPIENTS: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Parcel<'a, Job> {
    pub job: Job,
    pub size: u64,
    #[serde(borrow)]
    pub first_chunk: &'a BStr,
}

#[derive(Serialize, Deserialize)]
pub enum Response<Report> {
    /// Answered with the chunk that starts there.
    Want {
        offset: u64,
    },
    Done(Report),
}

#[derive(Serialize, Deserialize)]
pub enum LocalJob {
    /// Reports an `Outcome` for this and for each job just before it that said `more_follow`.
    /// Those are sent without waiting, so each of their messages must be a single chunk.
    Deliver { permit: Permit, envelope: Envelope, time_limit: Duration, more_follow: bool },
    /// Has no content, and reports an `Answer<Presence>`.
    Probe { permit: Permit },
}

#[derive(Serialize, Deserialize)]
pub enum RemoteRequest {
    Deliver(RemoteJob),
    /// Has no content, and reports a `Vec<TimedOut>`.
    ListTimeouts,
    /// The same, and then forgets them.
    ClearTimeouts,
}

/// An address that has not answered attempts to connect.
#[derive(Serialize, Deserialize)]
pub struct TimedOut {
    pub address: IpAddr,
    pub seconds_ago: u64,
    pub count: u8,
}

/// Reports an `Outcome` for each recipient. All of them are at one domain.
#[derive(Serialize, Deserialize)]
pub struct RemoteJob {
    pub envelope: Envelope,
    pub eight_bit: bool,
    /// Without it, a host that has all the connections it may is soon reported as [`HOST_BUSY`].
    pub waits_for_host: bool,
    /// Changes when the admin asks for a retry, which ends every back-off.
    pub retry_round: u64,
}

/// The status of a deferral whose text names a host that has no connection to spare.
pub const HOST_BUSY: &str = "4.4.5";

pub fn is_host_busy(outcome: &Outcome) -> bool {
    outcome.verdict == Verdict::Deferral && outcome.remote.is_none() && outcome.status() == HOST_BUSY
}

/// Content that can be read from any offset.
pub trait Chunks {
    fn size(&self) -> u64;
    /// Up to [`CHUNK_BYTES`]; empty only at the end.
    fn chunk(&mut self, offset: u64) -> io::Result<&[u8]>;
}

/// For a job that has no message.
pub struct NoContent;

impl Chunks for NoContent {
    fn size(&self) -> u64 {
        0
    }

    fn chunk(&mut self, _: u64) -> io::Result<&[u8]> {
        Ok(&[])
    }
}

pub fn send_job(link: &mut Link, job: &impl Serialize, content: &mut impl Chunks) -> io::Result<()> {
    link.send(&Parcel { job, size: content.size(), first_chunk: content.chunk(0)?.as_bstr() })
}

/// Sends a job, serves its content and returns the report.
pub fn hand_over<Report: DeserializeOwned>(
    link: &mut Link,
    job: &impl Serialize,
    content: &mut impl Chunks,
) -> io::Result<Report> {
    send_job(link, job, content)?;
    loop {
        match link.receive()? {
            Response::Want { offset } => link.send(&content.chunk(offset)?.as_bstr())?,
            Response::Done(report) => return Ok(report),
        }
    }
}

/// The receiving end of a job's content.
pub struct Content<'a> {
    link: &'a mut Link,
    size: u64,
    position: u64,
    chunk: Vec<u8>,
    chunk_offset: u64,
}

impl<'a> Content<'a> {
    pub fn receive<Job: DeserializeOwned>(link: &'a mut Link) -> io::Result<(Job, Self)> {
        let Parcel { job, size, first_chunk } = link.receive()?;
        let chunk = first_chunk.to_vec();
        Ok((job, Self { link, size, position: 0, chunk, chunk_offset: 0 }))
    }

    pub fn report(self, report: &impl Serialize) -> io::Result<()> {
        self.link.send(&Response::Done(report))
    }
}

impl BufRead for Content<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position >= self.size {
            return Ok(&[]);
        }
        if !(self.chunk_offset..self.chunk_offset + self.chunk.len() as u64).contains(&self.position) {
            self.link.send(&Response::<()>::Want { offset: self.position })?;
            let chunk: &BStr = self.link.receive()?;
            if chunk.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            chunk.as_bytes().clone_into(&mut self.chunk);
            self.chunk_offset = self.position;
        }
        Ok(&self.chunk[(self.position - self.chunk_offset) as usize..])
    }

    fn consume(&mut self, amount: usize) {
        self.position += amount as u64;
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(buffer)?;
        self.consume(amount);
        Ok(amount)
    }
}

impl Seek for Content<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(distance) => self.size.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
