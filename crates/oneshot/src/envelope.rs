//! The envelope of qmail's queue interface: `F sender \0`, `T recipient \0` for each, and `\0`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;

use nextmail_mail::{Address, Envelope};

use crate::Failure;
use crate::queue_exit::{ADDRESS_TOO_LONG, BAD_ENVELOPE, READ_FAILED, REFUSED};

/// Some hundreds of thousands of recipients, and within what `queue-submit` takes.
const MOST_BYTES: u64 = 16 << 20;

/// `None` if an address has a NUL byte.
pub fn encode(envelope: &Envelope) -> Option<Vec<u8>> {
    let recipients = envelope.recipients.iter().map(|recipient| (b'T', &recipient.address));
    let mut records = Vec::new();
    for (tag, address) in std::iter::once((b'F', &envelope.sender)).chain(recipients) {
        records.push(tag);
        records.extend(Some(address.as_bytes()).filter(|bytes| !bytes.contains(&0))?);
        records.push(0);
    }
    records.push(0);
    Some(records)
}

/// Reads it from descriptor 1, and fails with `qmail-queue`'s exit status.
pub fn read() -> Result<Envelope, Failure> {
    let failure = |code, text: &str| Failure { code, text: text.into() };
    let unreadable = |error: io::Error| {
        failure(READ_FAILED, &format!("cannot read the envelope from descriptor 1: {error}"))
    };
    let file = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(unreadable)?);
    let mut input = BufReader::new(file).take(MOST_BYTES);
    let mut addresses = Vec::new();
    loop {
        let mut record = Vec::new();
        // The tag and the address, and one byte more than may follow.
        let most = 1 + Address::MAX_LENGTH + 1;
        input.by_ref().take(most as u64).read_until(0, &mut record).map_err(unreadable)?;
        match (&record[..], addresses.is_empty()) {
            ([0], false) => return Ok(Envelope::new(addresses.remove(0), addresses)),
            ([b'F', address @ .., 0], true) | ([b'T', address @ .., 0], false) => {
                addresses.push(Address::new(address))
            }
            ([b'F', ..], true) | ([b'T', ..], false) | ([], _) => {
                return Err(match record.len() {
                    length if length == most => failure(ADDRESS_TOO_LONG, "an address is too long"),
                    _ if input.limit() == 0 => {
                        failure(REFUSED, &format!("the envelope is over {MOST_BYTES} bytes"))
                    }
                    _ => failure(READ_FAILED, "the envelope ends early, so the message is cancelled"),
                });
            }
            _ => return Err(failure(BAD_ENVELOPE, "the envelope is malformed")),
        }
    }
}
