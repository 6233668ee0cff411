//! A server's one-line replies.

use std::borrow::Cow;
use std::fmt;

use nextmail_ipc::submit::NotQueued;

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub code: u16,
    status: Cow<'static, str>,
    text: Cow<'static, str>,
}

impl Reply {
    /// `text` must hold nothing that the client sent.
    pub fn new(code: u16, status: &'static str, text: impl Into<Cow<'static, str>>) -> Self {
        Self { code, status: status.into(), text: text.into() }
    }

    /// As QMQP and QMTP put it.
    pub fn in_qmail_form(&self) -> String {
        format!("{}{} (#{})", if self.code >= 500 { 'D' } else { 'Z' }, self.text, self.status)
    }

    pub fn mailbox_full() -> Self {
        Self::new(552, "5.2.2", "The mailbox has no room for this message")
    }

    pub fn too_large(limit: u64) -> Self {
        Self::new(552, "5.3.4", format!("The message is over the limit of {limit} bytes"))
    }
}

impl From<NotQueued> for Reply {
    fn from(refusal: NotQueued) -> Self {
        let (code, text) = match refusal {
            NotQueued::Program { ref text, .. } => {
                (if refusal.is_permanent() { 554 } else { 451 }, &text[..])
            }
            NotQueued::DiskFull => (452, "The disk is full; try again later"),
            NotQueued::Unavailable(_) => (451, "The queue is not available; try again later"),
            NotQueued::BadAddress => (554, "An address is too long"),
            NotQueued::Looping => (554, "The message is in a loop: it has passed through too many hosts"),
        };
        Self { code, status: refusal.status().to_owned().into(), text: text.to_owned().into() }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.code, self.status, self.text)
    }
}
