//! One message, from MAIL to the end of its content.

use nextmail_ipc::submit::NotQueued;
use nextmail_mail::header::HopCount;
use nextmail_mail::{Envelope, Recipient};

use super::{Accepted, Config, Reply};
use crate::data::{Decoded, Decoder};

/// What the queue and delivery put on top of a message, generously: it counts against a quota.
const ADDED_BYTES: u64 = 1024;

/// Long addresses use up the allowance sooner, so that a session's envelope stays small.
const BYTES_PER_RECIPIENT: usize = 256;

/// RFC 5321 §4.5.3.1.8.
const FEWEST_RECIPIENTS: usize = 100;

pub struct Transaction {
    pub envelope: Envelope,
    announced_size: u64,
    recipient_bytes: usize,
    /// The most room that any recipient has.
    room: u64,
    /// `None` until the content begins.
    content: Option<Content>,
}

struct Content {
    decoder: Decoder,
    hops: HopCount,
    size: u64,
}

impl Accepted {
    /// The most bytes that a client may send to it.
    pub fn room_for_content(&self) -> u64 {
        self.room.unwrap_or(u64::MAX).saturating_sub(ADDED_BYTES)
    }
}

impl Config {
    /// Whether an envelope with `count` recipients, of `bytes` in all, may take no more.
    pub fn is_full(&self, count: usize, bytes: usize) -> bool {
        let is_bulky = bytes >= self.most_recipients.saturating_mul(BYTES_PER_RECIPIENT);
        count >= self.most_recipients || is_bulky && count >= FEWEST_RECIPIENTS
    }
}

impl Transaction {
    pub fn new(envelope: Envelope, announced_size: u64) -> Self {
        Self { envelope, announced_size, recipient_bytes: 0, room: 0, content: None }
    }

    pub fn add(&mut self, recipient: Recipient, room: u64) -> Result<(), Reply> {
        if room < self.announced_size.max(1) {
            return Err(Reply::mailbox_full());
        }
        self.room = self.room.max(room);
        self.recipient_bytes += recipient.address.as_bytes().len()
            + recipient.original.as_ref().map_or(0, |original| original.len());
        self.envelope.recipients.push(recipient);
        Ok(())
    }

    pub fn is_full(&self, config: &Config) -> bool {
        config.is_full(self.envelope.recipients.len(), self.recipient_bytes)
    }

    pub fn has_content(&self) -> bool {
        self.content.is_some()
    }

    pub fn size(&self) -> u64 {
        self.content.as_ref().map_or(0, |content| content.size)
    }

    /// Lets `decode` add content to `out`. Once the message is sure to be refused, nothing is kept.
    pub fn receive<T>(
        &mut self,
        config: &Config,
        out: &mut Vec<u8>,
        decode: impl FnOnce(&mut Decoder, &mut Vec<u8>) -> T,
    ) -> T {
        let fresh =
            || Content { decoder: Decoder::new(config.allows_bare_lf), hops: HopCount::default(), size: 0 };
        let content = self.content.get_or_insert_with(fresh);
        let start = out.len();
        let result = decode(&mut content.decoder, out);
        content.hops.feed(&out[start..]);
        content.size += (out.len() - start) as u64;
        if self.refusal(config).is_some() {
            out.clear();
        }
        result
    }

    pub fn receive_chunk(
        &mut self,
        config: &Config,
        input: &[u8],
        is_end: bool,
        out: &mut Vec<u8>,
    ) -> Decoded {
        self.receive(config, out, |decoder, out| {
            let decoded = decoder.chunk(input, out);
            if is_end {
                decoder.finish(out);
            }
            decoded
        })
    }

    pub fn refusal(&self, config: &Config) -> Option<Reply> {
        let content = self.content.as_ref()?;
        match config.size_limit {
            Some(limit) if content.size > limit => Some(Reply::too_large(limit)),
            _ if content.hops.hops() >= HopCount::LIMIT => Some(NotQueued::Looping.into()),
            // Refused now, it cannot bounce later to a forged sender.
            _ if content.size > self.room => Some(Reply::mailbox_full()),
            _ => None,
        }
    }
}
