//! Who a message is from and for, and how it got here.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::Address;

/// Names a message in the queue, in its Received line, in the 250 reply and in every log line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub sender: Address,
    pub recipients: Vec<Recipient>,
    /// RFC 3461 §4.3.
    pub returned: Option<Return>,
    /// RFC 3461 §4.4, decoded.
    pub envelope_id: Option<BString>,
    /// RFC 6531 §3.4.
    pub smtputf8: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipient {
    pub address: Address,
    /// RFC 3461 §4.1.
    pub notify: Option<Notify>,
    /// RFC 3461 §4.2, as `type;address`, decoded.
    pub original: Option<BString>,
}

/// How much of the message a failure notice carries.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Return {
    Full,
    Headers,
}

/// Which events the sender wants to hear of. None of them is `NEVER`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notify {
    pub success: bool,
    pub failure: bool,
    pub delay: bool,
}

/// Where a message came from. The queue believes it only from the UID that could know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Network {
        client: IpAddr,
        trusted: bool,
    },
    Bounce,
    Forward,
    Local,
    /// Through the `qmail-queue` with this process id.
    QueueProgram(u32),
}

/// Where a recipient's copy goes. It is decided once.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Route {
    /// By `locals` or `virtualdomains`; the address carries any prepend.
    Local(Address),
    /// To a domain in the directory.
    Hosted(Address),
    Remote(Address),
}

/// What an admin can do to a message in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Retry,
    Hold,
    Release,
    Delete,
}

impl Envelope {
    pub fn new(sender: Address, recipients: impl IntoIterator<Item = Address>) -> Self {
        let recipient = |address| Recipient { address, ..Recipient::default() };
        Self { sender, recipients: recipients.into_iter().map(recipient).collect(), ..Self::default() }
    }
}

impl Origin {
    /// The number by which whoever queued message `id` knows it: qmail's `qp`.
    pub fn receipt_number(&self, id: MessageId) -> u64 {
        if let Self::QueueProgram(pid) = *self { pid.into() } else { id.0 }
    }
}

impl Recipient {
    pub fn wants_failure_notice(&self) -> bool {
        self.notify.is_none_or(|notify| notify.failure)
    }

    pub fn wants_success_notice(&self) -> bool {
        self.notify.is_some_and(|notify| notify.success)
    }
}

impl Route {
    pub fn address(&self) -> &Address {
        let (Self::Local(address) | Self::Hosted(address) | Self::Remote(address)) = self;
        address
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }
}

impl Notify {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut notify = Self::default();
        if !text.eq_ignore_ascii_case(b"NEVER") {
            for word in text.to_ascii_uppercase().split(|&byte| byte == b',') {
                match word {
                    b"SUCCESS" => notify.success = true,
                    b"FAILURE" => notify.failure = true,
                    b"DELAY" => notify.delay = true,
                    _ => return None,
                }
            }
        }
        Some(notify)
    }
}

impl fmt::Display for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = [(self.success, "SUCCESS"), (self.failure, "FAILURE"), (self.delay, "DELAY")];
        let wanted: Vec<&str> = events.iter().filter(|(on, _)| *on).map(|(_, word)| *word).collect();
        if wanted.is_empty() { f.write_str("NEVER") } else { f.write_str(&wanted.join(",")) }
    }
}

impl Return {
    pub fn parse(text: &[u8]) -> Option<Self> {
        [Self::Full, Self::Headers]
            .into_iter()
            .find(|kind| text.eq_ignore_ascii_case(kind.as_str().as_bytes()))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Full => "FULL",
            Self::Headers => "HDRS",
        }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for MessageId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
