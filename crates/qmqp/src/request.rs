//! A server's reading of requests, with no I/O and in fixed memory, however the bytes are cut.

use std::fmt;

use nextmail_mail::Address;

/// As in qmail.
const LONGEST_NETSTRING: u64 = 2_000_000_009;
const LONGEST_ADDRESS: usize = 999;
const MOST_DIGITS: u8 = 99;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Qmqp,
    Qmtp,
}

/// An address is `None` if it is too long or has a NUL byte.
#[derive(Debug, PartialEq)]
pub enum Event {
    NeedInput,
    /// A message follows.
    Begin,
    /// More of it has been added to the content, with LF line ends.
    Content,
    Sender(Option<Address>),
    Recipient(Option<Address>),
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Malformed,
    TooLarge,
}

pub struct RequestReader {
    protocol: Protocol,
    part: Part,
    place: Place,
    /// What is left of the netstring that holds this one, if there is such.
    enclosure: Option<u64>,
    line_ends: LineEnds,
    address: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// QMQP's whole request, or QMTP's list of recipients.
    Enclosure,
    Message,
    Sender,
    Recipient,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Length {
        value: u64,
        digits: u8,
    },
    /// The byte by which QMTP says how a message's lines end.
    Mark {
        left: u64,
    },
    Bytes {
        left: u64,
    },
    Comma,
}

const START: Place = Place::Length { value: 0, digits: 0 };

enum LineEnds {
    Lf,
    CrLf { held_cr: bool },
}

impl RequestReader {
    pub fn new(protocol: Protocol) -> Self {
        let part = if protocol == Protocol::Qmqp { Part::Enclosure } else { Part::Message };
        Self { protocol, part, place: START, enclosure: None, line_ends: LineEnds::Lf, address: Vec::new() }
    }

    pub fn is_between_requests(&self) -> bool {
        self.place == START && self.part == Self::new(self.protocol).part
    }

    /// Takes what it uses off the front of `input`.
    pub fn step(&mut self, input: &mut &[u8], content: &mut Vec<u8>) -> Result<Event, Fault> {
        while !input.is_empty() {
            let wanted = if let Place::Bytes { left } = self.place { left } else { 1 };
            let bytes;
            (bytes, *input) = input.split_at(wanted.min(input.len() as u64) as usize);
            if let Some(left) = &mut self.enclosure {
                *left = left.checked_sub(bytes.len() as u64).ok_or(Fault::Malformed)?;
            }
            if let Some(event) = self.take(bytes, content)? {
                return Ok(event);
            }
        }
        Ok(Event::NeedInput)
    }

    fn take(&mut self, bytes: &[u8], content: &mut Vec<u8>) -> Result<Option<Event>, Fault> {
        match (self.place, bytes[0]) {
            (Place::Length { value, .. }, b':') => return self.open(value),
            (Place::Length { value, digits: digits @ ..MOST_DIGITS }, digit @ b'0'..=b'9') => {
                let value = value * 10 + u64::from(digit - b'0');
                if value > LONGEST_NETSTRING {
                    return Err(Fault::TooLarge);
                }
                self.place = Place::Length { value, digits: digits + 1 };
            }
            (Place::Mark { left }, mark @ (b'\n' | b'\r')) => {
                self.line_ends = if mark == b'\n' { LineEnds::Lf } else { LineEnds::CrLf { held_cr: false } };
                self.expect(left);
                return Ok(Some(Event::Begin));
            }
            (Place::Bytes { left }, _) => {
                self.expect(left - bytes.len() as u64);
                if self.part == Part::Message {
                    self.line_ends.convert(bytes, self.place == Place::Comma, content);
                    return Ok(Some(Event::Content));
                }
                self.address.extend(bytes.iter().take(LONGEST_ADDRESS + 1 - self.address.len()));
            }
            (Place::Comma, b',') => return Ok(self.close()),
            _ => return Err(Fault::Malformed),
        }
        Ok(None)
    }

    fn expect(&mut self, left: u64) {
        self.place = if left == 0 { Place::Comma } else { Place::Bytes { left } };
    }

    fn open(&mut self, length: u64) -> Result<Option<Event>, Fault> {
        if self.enclosure.is_some_and(|left| length >= left) {
            return Err(Fault::Malformed);
        }
        match (self.part, self.protocol) {
            (Part::Enclosure, Protocol::Qmqp) => {
                (self.enclosure, self.part, self.place) = (Some(length), Part::Message, START)
            }
            (Part::Enclosure, Protocol::Qmtp) => {
                self.enclosure = Some(length);
                self.next_recipient();
            }
            (Part::Message, Protocol::Qmqp) => {
                self.expect(length);
                return Ok(Some(Event::Begin));
            }
            (Part::Message, Protocol::Qmtp) => {
                self.place = Place::Mark { left: length.checked_sub(1).ok_or(Fault::Malformed)? }
            }
            _ => self.expect(length),
        }
        Ok(None)
    }

    fn close(&mut self) -> Option<Event> {
        let address = Some(std::mem::take(&mut self.address))
            .filter(|address| address.len() <= LONGEST_ADDRESS && !address.contains(&0))
            .map(Address::new);
        match (self.part, self.protocol) {
            (Part::Enclosure, _) => {
                *self = Self::new(self.protocol);
                Some(Event::End)
            }
            (Part::Message, _) => {
                (self.part, self.place) = (Part::Sender, START);
                None
            }
            (Part::Sender, Protocol::Qmtp) => {
                (self.part, self.place) = (Part::Enclosure, START);
                Some(Event::Sender(address))
            }
            (part, _) => {
                self.next_recipient();
                Some(if part == Part::Sender { Event::Sender(address) } else { Event::Recipient(address) })
            }
        }
    }

    fn next_recipient(&mut self) {
        (self.part, self.place) = match self.enclosure.take_if(|left| *left == 0) {
            Some(_) => (Part::Enclosure, Place::Comma),
            None => (Part::Recipient, START),
        };
    }
}

impl LineEnds {
    fn convert(&mut self, bytes: &[u8], is_last: bool, out: &mut Vec<u8>) {
        let Self::CrLf { held_cr } = self else { return out.extend_from_slice(bytes) };
        for &byte in bytes {
            if std::mem::replace(held_cr, byte == b'\r') && byte != b'\n' {
                out.push(b'\r');
            }
            out.extend((byte != b'\r').then_some(byte));
        }
        out.extend((is_last && *held_cr).then_some(b'\r'));
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Malformed => "the request is malformed",
            Self::TooLarge => "the request is too large",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_reads_the_same_however_it_is_cut() {
        let qmqp: &[u8] = b"20:6:a\r\nb\r\r,1:s,1:r,0:,,";
        let qmtp: &[u8] = b"8:\ra\r\r\nb\r\r,1:s,7:1:r,0:,,";
        for (protocol, wire) in [(Protocol::Qmqp, qmqp), (Protocol::Qmtp, qmtp)] {
            for size in 1..=wire.len() {
                let (mut reader, mut content, mut events) =
                    (RequestReader::new(protocol), Vec::new(), Vec::new());
                for mut piece in wire.chunks(size) {
                    while !piece.is_empty() {
                        events.push(reader.step(&mut piece, &mut content).unwrap());
                    }
                }
                events.retain(|event| !matches!(event, Event::Content | Event::NeedInput));
                let recipient = |address: &str| Event::Recipient(Some(address.into()));
                let sender = Event::Sender(Some("s".into()));
                assert_eq!(events, [Event::Begin, sender, recipient("r"), recipient(""), Event::End]);
                assert_eq!(content, b"a\r\nb\r\r");
                assert!(reader.is_between_requests());
            }
        }
    }
}
