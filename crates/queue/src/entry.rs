//! A message file: the content, a trailer of records, and a footer of fixed width.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use bstr::ByteSlice;
use nextmail_mail::{Address, Envelope, MessageId, Notify, Origin, Recipient, Return};

use crate::damaged;
use crate::record::{Fields, Writer};

const MAGIC: &str = "nextmail-queue";
const VERSION: u32 = 1;
const FOOTER_BYTES: usize = "nextmail-queue 001 00000000000000000000 00000000 00000000\n".len();
const CHECKSUM_BYTES: usize = "00000000\n".len();
pub(crate) const MOST_TRAILER_BYTES: u64 = 128 << 20;

/// All that the queue knows of a message when it takes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: MessageId,
    /// Unix time.
    pub born: u64,
    /// The user who queued it.
    pub uid: u32,
    pub origin: Origin,
    pub envelope: Envelope,
    /// Whether the content has bytes outside ASCII.
    pub eight_bit: bool,
    /// Of the content alone.
    pub size: u64,
    pub checksum: u32,
}

/// What an entry must say of content that streams past.
#[derive(Default)]
pub(crate) struct Tally {
    pub size: u64,
    hasher: crc32fast::Hasher,
    eight_bit: bool,
}

impl Tally {
    pub fn add(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.hasher.update(bytes);
        self.eight_bit = self.eight_bit || !bytes.is_ascii();
    }

    pub fn entry(&self, id: MessageId, born: u64, uid: u32, origin: Origin, envelope: Envelope) -> Entry {
        let Self { size, eight_bit, .. } = *self;
        Entry { id, born, uid, origin, envelope, eight_bit, size, checksum: self.hasher.clone().finalize() }
    }
}

impl Entry {
    pub(crate) fn write_trailer(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.push(b'\n');
        Writer::new(out, "id").text(self.id);
        Writer::new(out, "born").text(self.born);
        Writer::new(out, "uid").text(self.uid);
        match &self.origin {
            Origin::Network { client, trusted } => {
                _ = Writer::new(out, "origin")
                    .text(if *trusted { "trusted" } else { "stranger" })
                    .text(client);
            }
            Origin::Bounce => _ = Writer::new(out, "origin").text("bounce"),
            Origin::Forward => _ = Writer::new(out, "origin").text("forward"),
            Origin::Local => _ = Writer::new(out, "origin").text("local"),
            Origin::QueueProgram(pid) => _ = Writer::new(out, "origin").text("local").text(pid),
        }
        let envelope = &self.envelope;
        for (_, tag) in
            [(self.eight_bit, "8bit"), (envelope.smtputf8, "smtputf8")].iter().filter(|(on, _)| *on)
        {
            Writer::new(out, tag);
        }
        if let Some(returned) = envelope.returned {
            Writer::new(out, "ret").text(returned.as_str());
        }
        if let Some(id) = &envelope.envelope_id {
            Writer::new(out, "envid").bytes(id);
        }
        Writer::new(out, "from").bytes(envelope.sender.as_bytes());
        for recipient in &envelope.recipients {
            Writer::new(out, "to").bytes(recipient.address.as_bytes());
            if let Some(notify) = recipient.notify {
                Writer::new(out, "notify").text(notify);
            }
            if let Some(original) = &recipient.original {
                Writer::new(out, "orcpt").bytes(original);
            }
        }
        let _ = write!(out, "{MAGIC} {VERSION:03} {:020} {:08x} ", self.size, self.checksum);
        let checksum = crc32fast::hash(&out[start..]);
        let _ = writeln!(out, "{checksum:08x}");
    }

    /// Reads the trailer of the file that should hold message `id`.
    pub(crate) fn read(file: &File, id: MessageId) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let tail_from = |start: u64| {
            let mut tail = vec![0; (length - start) as usize];
            file.read_exact_at(&mut tail, start).map(|()| tail)
        };
        let mut tail = tail_from(length.saturating_sub(1024))?;
        let footer = tail.len().checked_sub(FOOTER_BYTES).and_then(|start| parse_footer(&tail[start..]));
        let (version, size, checksum, trailer_checksum) =
            footer.ok_or_else(|| damaged("it has no trailer"))?;
        if version != VERSION {
            return Err(damaged(format!("its format is version {version}, from a later release")));
        }
        let trailer_bytes = length
            .checked_sub(size)
            .filter(|bytes| (FOOTER_BYTES as u64..MOST_TRAILER_BYTES).contains(bytes));
        let trailer_bytes = trailer_bytes.ok_or_else(|| damaged("its length is wrong"))? as usize;
        if trailer_bytes > tail.len() {
            tail = tail_from(size)?;
        }
        let trailer = &tail[tail.len() - trailer_bytes..];
        if crc32fast::hash(&trailer[..trailer_bytes - CHECKSUM_BYTES]) != trailer_checksum {
            return Err(damaged("its trailer fails its checksum"));
        }
        let (origin, envelope) = (Origin::Local, Envelope::default());
        let mut entry = Self { id, born: 0, uid: 0, origin, envelope, eight_bit: false, size, checksum };
        for line in trailer[..trailer_bytes - FOOTER_BYTES].split_str("\n") {
            entry
                .apply(Fields::new(line))
                .ok_or_else(|| damaged(format!("bad record {:?}", line.as_bstr())))?;
        }
        if entry.id == id { Ok(entry) } else { Err(damaged(format!("it holds message {}", entry.id))) }
    }

    fn apply(&mut self, mut fields: Fields<'_>) -> Option<()> {
        let envelope = &mut self.envelope;
        match fields.word()? {
            "id" => self.id = fields.parse()?,
            "born" => self.born = fields.parse()?,
            "uid" => self.uid = fields.parse()?,
            "origin" => {
                self.origin = match fields.word()? {
                    "bounce" => Origin::Bounce,
                    "forward" => Origin::Forward,
                    "local" => fields.parse().map_or(Origin::Local, Origin::QueueProgram),
                    client => Origin::Network { trusted: client == "trusted", client: fields.parse()? },
                }
            }
            "8bit" => self.eight_bit = true,
            "smtputf8" => envelope.smtputf8 = true,
            "ret" => envelope.returned = Some(Return::parse(&fields.bytes()?)?),
            "envid" => envelope.envelope_id = Some(fields.bytes()?),
            "from" => envelope.sender = Address::new(fields.bytes()?),
            "to" => envelope
                .recipients
                .push(Recipient { address: Address::new(fields.bytes()?), ..Recipient::default() }),
            "notify" => envelope.recipients.last_mut()?.notify = Some(Notify::parse(&fields.bytes()?)?),
            "orcpt" => envelope.recipients.last_mut()?.original = Some(fields.bytes()?),
            // New tags need no new version, unless ignoring them would do harm.
            _ => {}
        }
        Some(())
    }
}

fn parse_footer(footer: &[u8]) -> Option<(u32, u64, u32, u32)> {
    let mut fields = Fields::new(footer.strip_suffix(b"\n")?);
    fields.word().filter(|magic| *magic == MAGIC)?;
    let hex = |word| u32::from_str_radix(word, 16).ok();
    Some((fields.parse()?, fields.parse()?, hex(fields.word()?)?, hex(fields.word()?)?))
}

/// A message's content. The last bytes are given only if the whole has the right checksum.
pub struct Reader {
    file: File,
    size: u64,
    checksum: u32,
    hasher: crc32fast::Hasher,
    hashed: u64,
}

impl Reader {
    pub(crate) fn new(file: File, entry: &Entry) -> Self {
        Self { file, size: entry.size, checksum: entry.checksum, hasher: crc32fast::Hasher::new(), hashed: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buffer` or reaches the end. It may go back over what it has read, but not skip.
    pub fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let seen = self.hashed.checked_sub(offset).ok_or(io::ErrorKind::InvalidInput)?;
        let amount = (self.size - offset).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..amount], offset)?;
        let unseen = buffer[..amount].get(seen as usize..).unwrap_or_default();
        self.hasher.update(unseen);
        self.hashed += unseen.len() as u64;
        if self.hashed == self.size && self.hasher.clone().finalize() != self.checksum {
            return Err(damaged("its content fails its checksum"));
        }
        Ok(amount)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_at(buffer, self.hashed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = "hello\n\nid 12\nborn 1800000000\nuid 7\norigin trusted ::1\nsmtputf8\nret HDRS\nenvid a%20b\n\
        from \nto %D1%8F@example.org\nnotify SUCCESS,DELAY\norcpt rfc822;x@y\nto odd%20name%0A@example.org\n\
        nextmail-queue 001 00000000000000000006 363a3020 c4743d99\n";

    fn sample() -> Entry {
        let mut envelope =
            Envelope::new(Address::default(), ["я@example.org".into(), "odd name\n@example.org".into()]);
        envelope.recipients[0].notify = Notify::parse(b"success,delay");
        envelope.recipients[0].original = Some("rfc822;x@y".into());
        (envelope.returned, envelope.envelope_id, envelope.smtputf8) =
            (Some(Return::Headers), Some("a b".into()), true);
        let origin = Origin::Network { client: "::1".parse().unwrap(), trusted: true };
        let checksum = crc32fast::hash(b"hello\n");
        Entry {
            id: MessageId(12),
            born: 1_800_000_000,
            uid: 7,
            origin,
            envelope,
            eight_bit: false,
            size: 6,
            checksum,
        }
    }

    fn read(bytes: &[u8]) -> io::Result<(Entry, Vec<u8>)> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        let entry = Entry::read(&file, MessageId(12))?;
        let mut content = Vec::new();
        Reader::new(file, &entry).read_to_end(&mut content)?;
        Ok((entry, content))
    }

    #[test]
    fn version_1_is_written_and_read_as_stored() {
        let mut bytes = b"hello\n".to_vec();
        sample().write_trailer(&mut bytes);
        assert_eq!(bytes.as_bstr(), STORED);
        assert_eq!(read(STORED.as_bytes()).unwrap(), (sample(), b"hello\n".to_vec()));
    }

    #[test]
    fn any_changed_or_missing_byte_is_noticed() {
        for index in 0..STORED.len() {
            let mut bytes = STORED.as_bytes().to_vec();
            assert!(read(&bytes[..index]).is_err());
            bytes[index] ^= 1;
            assert!(read(&bytes).is_err(), "byte {index}");
        }
    }
}
