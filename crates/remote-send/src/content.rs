//! A job's message, fetched from `queue-manager` a chunk at a time.

use std::io;

use bstr::BStr;
use nextmail_ipc::AsyncLink;
use nextmail_ipc::delivery::{Parcel, RemoteJob, Response};

pub struct Content<'a> {
    link: &'a mut AsyncLink,
    pub size: u64,
    first_chunk: Vec<u8>,
}

impl<'a> Content<'a> {
    pub async fn receive(link: &'a mut AsyncLink) -> io::Result<(RemoteJob, Self)> {
        let Parcel { job, size, first_chunk } = link.receive().await?;
        let first_chunk = first_chunk.to_vec();
        Ok((job, Self { link, size, first_chunk }))
    }

    /// Never empty, for an offset below the size.
    pub async fn chunk(&mut self, offset: u64) -> io::Result<&[u8]> {
        let chunk: &[u8] = match offset {
            0 => &self.first_chunk,
            _ => {
                self.link.send(&Response::<()>::Want { offset }).await?;
                self.link.receive::<&BStr>().await?
            }
        };
        if chunk.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(chunk) }
    }
}
