//! The one point that every message passes, whole and with its origin, before it is committed.
//!
//! It runs on the submitter's own thread, so a slow check holds up no other message, and a refusal
//! reaches the client in place of its 250. Checks here may only count bytes and lines. One that
//! parses mail belongs in a confined process of its own, which this function streams `content` to.

use std::io::Read;

use nextmail_ipc::submit::NotQueued;
use nextmail_mail::header::HopCount;
use nextmail_mail::{Address, Envelope, Origin};

pub fn inspect(origin: &Origin, envelope: &Envelope, mut content: impl Read) -> Result<(), NotQueued> {
    let addresses = envelope.recipients.iter().map(|recipient| &recipient.address).chain([&envelope.sender]);
    if addresses
        .map(Address::as_bytes)
        .any(|address| address.len() > Address::MAX_LENGTH || address.contains(&0))
    {
        return Err(NotQueued::BadAddress);
    }
    // As in qmail, a local user's mail is not counted.
    if matches!(origin, Origin::Local | Origin::QueueProgram(_)) {
        return Ok(());
    }
    let (mut count, mut buffer) = (HopCount::default(), [0; 4096]);
    while !count.has_ended() {
        match content.read(&mut buffer)? {
            0 => break,
            amount => count.feed(&buffer[..amount]),
        }
    }
    // The two lines that this host has just added do not count.
    if count.hops() >= HopCount::LIMIT + 2 { Err(NotQueued::Looping) } else { Ok(()) }
}
