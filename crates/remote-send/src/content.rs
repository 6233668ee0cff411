//! A job's message, fetched a chunk at a time from `queue-manager` or from a file.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;

use bstr::BStr;
use nextmail_ipc::AsyncLink;
use nextmail_ipc::delivery::{CHUNK_BYTES, Parcel, RemoteRequest, Response};

pub struct Content<'a> {
    source: Source<'a>,
    pub size: u64,
}

enum Source<'a> {
    Manager { link: &'a mut AsyncLink, first_chunk: Vec<u8> },
    File { file: File, start: u64, buffer: Vec<u8> },
}

impl<'a> Content<'a> {
    pub async fn receive(link: &'a mut AsyncLink) -> io::Result<(RemoteRequest, Self)> {
        let Parcel { job, size, first_chunk } = link.receive().await?;
        let first_chunk = first_chunk.to_vec();
        Ok((job, Self { source: Source::Manager { link, first_chunk }, size }))
    }

    /// What is left of a regular file, from where it has been read to.
    pub fn rest_of(mut file: File) -> io::Result<Self> {
        let start = file.stream_position()?;
        let size = file.metadata()?.len().saturating_sub(start);
        Ok(Self { source: Source::File { file, start, buffer: vec![0; CHUNK_BYTES] }, size })
    }

    /// Never empty, for an offset below the size.
    pub async fn chunk(&mut self, offset: u64) -> io::Result<&[u8]> {
        let chunk: &[u8] = match &mut self.source {
            Source::Manager { first_chunk, .. } if offset == 0 => first_chunk,
            Source::Manager { link, .. } => {
                link.send(&Response::<()>::Want { offset }).await?;
                link.receive::<&BStr>().await?
            }
            Source::File { file, start, buffer } => {
                let amount = file.read_at(buffer, *start + offset)?;
                &buffer[..amount]
            }
        };
        if chunk.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(chunk) }
    }

    pub async fn is_eight_bit(&mut self) -> io::Result<bool> {
        let mut offset = 0;
        while offset < self.size {
            match self.chunk(offset).await? {
                chunk if chunk.is_ascii() => offset += chunk.len() as u64,
                _ => return Ok(true),
            }
        }
        Ok(false)
    }
}
