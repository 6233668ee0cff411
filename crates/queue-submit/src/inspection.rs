//! The one point that every message passes, whole and with its origin, before it is committed.
//!
//! It runs on the submitter's own thread, so a slow check holds up no other message, and a refusal
//! reaches the client in place of its 250. Checks here may only count bytes and lines. One that
//! parses mail belongs in a confined process of its own, which this function streams `content` to.

use std::io::Read;

use nextmail_ipc::submit::NotQueued;
use nextmail_mail::Origin;
use nextmail_mail::header::HopCount;

pub fn inspect(origin: &Origin, mut content: impl Read) -> Result<(), NotQueued> {
    // Our own Received lines do not count against the limit.
    let ours = if matches!(origin, Origin::Network { .. }) { 2 } else { 1 };
    let (mut count, mut buffer) = (HopCount::default(), [0; 4096]);
    while !count.has_ended() {
        match content.read(&mut buffer)? {
            0 => break,
            amount => count.feed(&buffer[..amount]),
        }
    }
    if count.hops() >= HopCount::LIMIT + ours { Err(NotQueued::Looping) } else { Ok(()) }
}
