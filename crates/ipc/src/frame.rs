//! A frame is a version byte, a little-endian length, and a value in postcard.

use std::io;

use serde::{Deserialize, Serialize};

/// Changes whenever a request does, so that programs of different releases refuse each other.
const VERSION: u8 = 1;

pub const HEADER: usize = 5;

/// Enough for any frame without a long list in it.
pub const DEFAULT_LIMIT: usize = 1 << 20;

/// A buffer that grew past this is not kept for the next frame.
const KEPT: usize = 256 << 10;

pub fn encode(buffer: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    reset(buffer);
    buffer.extend([VERSION, 0, 0, 0, 0]);
    postcard::to_io(value, &mut *buffer).map_err(io::Error::other)?;
    let length = u32::try_from(buffer.len() - HEADER).map_err(io::Error::other)?;
    buffer[1..HEADER].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Makes `buffer` as long as the value that `header` announces.
pub fn expect(buffer: &mut Vec<u8>, header: [u8; HEADER], limit: usize) -> io::Result<()> {
    let [version, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    if version != VERSION {
        return Err(invalid("the other program is from another release; restart NextMail"));
    }
    if length > limit {
        return Err(invalid(format!("a frame of {length} bytes is over the limit of {limit}")));
    }
    if length > KEPT {
        // Fresh zeroed pages cost nothing until the sender really fills them.
        *buffer = vec![0; length];
    } else {
        reset(buffer);
        buffer.resize(length, 0);
    }
    Ok(())
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(invalid)
}

fn reset(buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.shrink_to(KEPT);
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
