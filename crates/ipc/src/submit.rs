//! Requests to `queue-submit`.

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Duration;

use bstr::{BStr, ByteSlice};
use nextmail_mail::{Envelope, MessageId, Origin};
use serde::{Deserialize, Serialize};

use crate::Link;

/// How much content a client gathers before it sends a piece.
pub const PIECE_BYTES: usize = 128 << 10;

/// Room for the envelope of a very large mailing list.
pub const FRAME_LIMIT: usize = 32 << 20;

/// How long a client waits for the disk.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// How long the queue waits for the next piece of a message.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    /// Part of a message, with LF line ends. The last part brings the envelope, and is answered
    /// with [`Receipt`]. Hanging up before it cancels the message.
    Piece {
        origin: Origin,
        #[serde(borrow)]
        content: &'a BStr,
        envelope: Option<Envelope>,
    },
    /// From `queue-manager` alone. From now on it is sent [`News`], the first at once, and sends
    /// lists of the ids that it has finished with.
    Follow,
    /// From `qmail-queue`, which has written this message to the queue itself. There is no answer.
    Deposited(MessageId),
    /// From `smtpd` to `queue-runner`: gives this client's tcprules rule, or why that cannot be read.
    /// The rule also holds for the next message on the link.
    Rule { service: &'a str, client: IpAddr },
}

pub type Receipt = Result<Queued, NotQueued>;

/// The message is on disk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Queued {
    pub id: MessageId,
    pub born: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum NotQueued {
    #[error("the queue's disk is full")]
    DiskFull,
    #[error("an address is too long or has a NUL byte")]
    BadAddress,
    #[error("the message is in a loop: it has passed through too many hosts")]
    Looping,
    #[error("the queue is not available: {0}")]
    Unavailable(String),
    /// From a site's queue program. The text is one line.
    #[error("{text}")]
    Program { status: String, text: String },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct News {
    pub arrived: Vec<MessageId>,
    /// These have left the queue, and no crash can bring them back.
    pub gone: Vec<MessageId>,
}

impl NotQueued {
    /// The RFC 3463 code.
    pub fn status(&self) -> &str {
        match self {
            Self::Program { status, .. } => status,
            Self::DiskFull => "4.3.1",
            Self::BadAddress => "5.1.3",
            Self::Looping => "5.4.6",
            Self::Unavailable(_) => "4.3.0",
        }
    }

    pub fn is_permanent(&self) -> bool {
        self.status().starts_with('5')
    }
}

impl From<io::Error> for NotQueued {
    fn from(error: io::Error) -> Self {
        if nextmail_system::disk::is_full(&error) {
            Self::DiskFull
        } else {
            Self::Unavailable(error.to_string())
        }
    }
}

/// Queues a message over `link`. After an `Err`, the link must be dropped.
pub fn send(
    link: &mut Link,
    origin: &Origin,
    envelope: &Envelope,
    mut content: impl Read,
) -> io::Result<Receipt> {
    let mut piece = Vec::new();
    loop {
        piece.clear();
        let is_last = content.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut piece)? < PIECE_BYTES;
        let envelope = is_last.then(|| envelope.clone());
        link.send(&Request::Piece { origin: origin.clone(), content: piece.as_bstr(), envelope })?;
        if is_last {
            return link.receive();
        }
    }
}
