//! What has happened to a message so far: an append-only file of records, each with its checksum.

use std::io::{self, Write};

use bstr::ByteSlice;
use nextmail_mail::{Address, Order, Outcome, RemoteReply, Route, Verdict};

use crate::damaged;
use crate::record::{Fields, Writer};

const MAGIC: &str = "nextmail-progress";
const VERSION: u32 = 1;

const VERDICTS: [(Verdict, &str); 3] =
    [(Verdict::Success, "success"), (Verdict::Deferral, "deferral"), (Verdict::Failure, "failure")];
const ORDERS: [(Order, &str); 4] =
    [(Order::Retry, "retry"), (Order::Hold, "hold"), (Order::Release, "release"), (Order::Delete, "delete")];

/// Local and remote mail have their own limits and retry times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    Local,
    Remote,
}

/// Recipients are named by their place in the envelope.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Routed(usize, Route),
    Attempted(usize, Outcome),
    Due(Channel, u64),
    Ordered(Order),
}

#[derive(Debug, PartialEq)]
pub struct Progress {
    recipients: Vec<Status>,
    pending: [usize; 2],
    due: [u64; 2],
    pub held: bool,
    pub deleted: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub route: Option<Route>,
    pub last: Option<Outcome>,
}

impl Channel {
    pub const ALL: [Self; 2] = [Self::Local, Self::Remote];

    pub fn name(self) -> &'static str {
        ["local", "remote"][self as usize]
    }
}

impl Status {
    pub fn is_pending(&self) -> bool {
        self.last.as_ref().is_none_or(|outcome| outcome.verdict == Verdict::Deferral)
    }

    /// Local until it is routed.
    pub fn channel(&self) -> Channel {
        if self.route.as_ref().is_some_and(Route::is_remote) { Channel::Remote } else { Channel::Local }
    }
}

impl Progress {
    pub fn new(recipients: usize) -> Self {
        let pending = [recipients, 0];
        Self {
            recipients: vec![Status::default(); recipients],
            pending,
            due: [0; 2],
            held: false,
            deleted: false,
        }
    }

    pub fn recipients(&self) -> &[Status] {
        &self.recipients
    }

    pub fn is_settled(&self) -> bool {
        self.pending == [0; 2]
    }

    /// When the channel's recipients are next tried, unless there are none or the admin said no.
    pub fn due(&self, channel: Channel) -> Option<u64> {
        (self.pending[channel as usize] > 0 && !self.held && !self.deleted)
            .then_some(self.due[channel as usize])
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Routed(index, route) => self.update(index, |status| status.route = Some(route)),
            Event::Attempted(index, outcome) => self.update(index, |status| status.last = Some(outcome)),
            Event::Due(channel, time) => self.due[channel as usize] = time,
            Event::Ordered(Order::Retry) => self.due = [0; 2],
            Event::Ordered(Order::Hold) => self.held = true,
            Event::Ordered(Order::Release) => (self.held, self.due) = (false, [0; 2]),
            Event::Ordered(Order::Delete) => self.deleted = true,
        }
    }

    fn update(&mut self, index: usize, change: impl FnOnce(&mut Status)) {
        if let Some(status) = self.recipients.get_mut(index).filter(|status| status.is_pending()) {
            self.pending[status.channel() as usize] -= 1;
            change(status);
            self.pending[status.channel() as usize] += usize::from(status.is_pending());
        }
    }

    /// A line that a crash tore is passed over: at worst, a delivery is repeated.
    pub(crate) fn replay(&mut self, file: &[u8]) -> io::Result<()> {
        let intact = file.lines().filter_map(|line| {
            let (checksum, record) = line.split_once_str(" ")?;
            (u32::from_str_radix(checksum.to_str().ok()?, 16).ok()? == crc32fast::hash(record))
                .then_some(record)
        });
        for mut fields in intact.map(Fields::new) {
            match fields.word() {
                Some(MAGIC) if fields.parse() != Some(VERSION) => {
                    return Err(damaged("its progress file is from a later release"));
                }
                tag => tag
                    .and_then(|tag| Event::parse(tag, fields))
                    .into_iter()
                    .for_each(|event| self.apply(event)),
            }
        }
        Ok(())
    }
}

/// The bytes to append. They open with a line end, which closes any torn line before them.
pub(crate) fn encode(events: &[Event], is_first: bool) -> Vec<u8> {
    let mut records = Vec::new();
    if is_first {
        Writer::new(&mut records, MAGIC).text(VERSION);
    }
    events.iter().for_each(|event| event.write(&mut records));
    let mut out = if is_first { Vec::new() } else { b"\n".to_vec() };
    for record in records.lines() {
        let _ = writeln!(out, "{:08x} {}", crc32fast::hash(record), record.as_bstr());
    }
    out
}

fn name_of<T: PartialEq>(names: &[(T, &'static str)], value: &T) -> &'static str {
    names.iter().find(|(found, _)| found == value).expect("every value has a name").1
}

fn named<T: Copy>(names: &[(T, &str)], name: &str) -> Option<T> {
    names.iter().find(|(_, found)| *found == name).map(|(value, _)| *value)
}

impl Event {
    /// Whether losing it in a power cut would do more than bring a retry forward.
    pub fn must_be_durable(&self) -> bool {
        match self {
            Self::Attempted(_, outcome) => outcome.verdict != Verdict::Deferral,
            Self::Ordered(order) => *order != Order::Retry,
            Self::Routed(..) | Self::Due(..) => false,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Routed(index, route) => {
                let tag = match route {
                    Route::Local(_) => "local",
                    Route::Hosted(_) => "hosted",
                    Route::Remote(_) => "remote",
                };
                Writer::new(out, tag).text(index).bytes(route.address().as_bytes());
            }
            Self::Attempted(index, outcome) => {
                let mut record = Writer::new(out, name_of(&VERDICTS, &outcome.verdict));
                record.text(index).bytes(&outcome.text);
                if let Some(remote) = &outcome.remote {
                    record.bytes(&remote.host).bytes(&remote.reply).text(remote.sends_notices);
                }
            }
            Self::Due(channel, time) => _ = Writer::new(out, "due").text(channel.name()).text(time),
            Self::Ordered(order) => _ = Writer::new(out, name_of(&ORDERS, order)),
        }
    }

    fn parse(tag: &str, mut fields: Fields<'_>) -> Option<Self> {
        if let Some(verdict) = named(&VERDICTS, tag) {
            let (index, text) = (fields.parse()?, fields.bytes()?);
            let remote = match fields.bytes() {
                Some(host) => {
                    Some(RemoteReply { host, reply: fields.bytes()?, sends_notices: fields.parse()? })
                }
                None => None,
            };
            return Some(Self::Attempted(index, Outcome { verdict, text, remote }));
        }
        let route = match tag {
            "local" => Route::Local,
            "hosted" => Route::Hosted,
            "remote" => Route::Remote,
            "due" => {
                let name = fields.word()?;
                return Some(Self::Due(
                    Channel::ALL.into_iter().find(|found| found.name() == name)?,
                    fields.parse()?,
                ));
            }
            _ => return named(&ORDERS, tag).map(Self::Ordered),
        };
        Some(Self::Routed(fields.parse()?, route(Address::new(fields.bytes()?))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_a_torn_line_before_them() {
        let mut refusal = Outcome::failure("5.1.1", "нет такого");
        refusal.remote =
            Some(RemoteReply { host: "mx".into(), reply: "550-a\n550 b".into(), sends_notices: true });
        let first =
            [Event::Routed(0, Route::Remote("a@b".into())), Event::Routed(1, Route::Remote("c@d".into()))];
        let second = [Event::Attempted(0, refusal), Event::Due(Channel::Remote, 400)];
        let torn = encode(&[Event::Ordered(Order::Hold)], false);
        let file = [&encode(&first, true)[..], &torn[..torn.len() - 2], &encode(&second, false)].concat();

        let (mut read, mut expected) = (Progress::new(2), Progress::new(2));
        read.replay(&file).unwrap();
        first.into_iter().chain(second).for_each(|event| expected.apply(event));
        assert_eq!(read, expected);
        assert_eq!((read.due(Channel::Local), read.due(Channel::Remote)), (None, Some(400)));
    }
}
