//! What became of one attempt to deliver to one recipient.

use std::fmt::{self, Write};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    /// Lines for the log and the bounce. Ours end with a status such as `(#5.1.1)`.
    pub text: BString,
    pub remote: Option<RemoteReply>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Success,
    Deferral,
    Failure,
}

/// The words of the next hop that decided an outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteReply {
    pub host: BString,
    /// With its code, and LF between lines.
    pub reply: BString,
    /// The next hop knows DSN, so any notice of success is its job (RFC 3461 §5.2.1).
    pub sends_notices: bool,
}

impl Outcome {
    /// As much of a program's output as qmail keeps.
    pub const MAX_TEXT: usize = 3000;

    pub fn new(verdict: Verdict, text: impl Into<BString>) -> Self {
        Self { verdict, text: text.into(), remote: None }
    }

    pub fn deferral(status: &str, reason: impl fmt::Display) -> Self {
        Self::new(Verdict::Deferral, format!("{reason} (#{status})\n"))
    }

    pub fn failure(status: &str, reason: impl fmt::Display) -> Self {
        Self::new(Verdict::Failure, format!("{reason} (#{status})\n"))
    }

    /// Cuts an overlong text in the middle, since its end has the status, and ends its last line.
    pub fn shorten(&mut self) {
        if let Some(excess @ 1..) = self.text.len().checked_sub(Self::MAX_TEXT) {
            let from = Self::MAX_TEXT / 2;
            self.text.splice(from..from + excess, *b"\n[...]\n");
        }
        if self.text.last().is_some_and(|&last| last != b'\n') {
            self.text.push(b'\n');
        }
        if let Some(remote) = &mut self.remote {
            remote.host.truncate(255);
            remote.reply.truncate(Self::MAX_TEXT);
        }
    }

    /// The RFC 3463 code: the last `(#x.y.z)` of ours, else the next hop's, else only the class.
    pub fn status(&self) -> &str {
        let ours = self.text.rsplit_once_str("(#").and_then(|(_, rest)| rest.split_str(")").next());
        let theirs = self
            .remote
            .as_ref()
            .and_then(|remote| remote.reply.get(4..)?.split(u8::is_ascii_whitespace).next());
        let (classes, general): (&[u8], _) = match self.verdict {
            Verdict::Success => (b"2", "2.0.0"),
            Verdict::Deferral => (b"4", "4.0.0"),
            // A message that has waited too long fails with a temporary code.
            Verdict::Failure => (b"45", "5.0.0"),
        };
        let is_number =
            |part: &str| (1..=3).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
        let is_status = |code: &&str| match code.split('.').collect::<Vec<_>>()[..] {
            [class, subject, detail] => {
                class.len() == 1 && classes.contains_str(class) && is_number(subject) && is_number(detail)
            }
            _ => false,
        };
        [ours, theirs]
            .into_iter()
            .flatten()
            .filter_map(|code| code.to_str().ok())
            .find(is_status)
            .unwrap_or(general)
    }
}

/// The line in which a local delivery reports what it did.
pub fn tally(files: usize, forwards: usize, programs: usize) -> String {
    format!("did {files}+{forwards}+{programs}\n")
}

/// Shows any bytes as one word of a log line, the way qmail does.
pub struct LogText<'a>(pub &'a [u8]);

impl fmt::Display for LogText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| {
            f.write_char(match byte {
                b'\n' => '/',
                b'%' => '_',
                b'!'..=b'~' => char::from(byte),
                _ => '_',
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_comes_from_our_text_then_the_remote_reply_then_the_verdict() {
        assert_eq!(Outcome::failure("5.1.1", "No mailbox.").status(), "5.1.1");
        assert_eq!(Outcome::new(Verdict::Failure, "fine (#2.0.0)").status(), "5.0.0");
        let mut outcome = Outcome::new(Verdict::Failure, "refused");
        outcome.remote = Some(RemoteReply {
            host: "mx".into(),
            reply: "550-5.7.26 no\n550 no".into(),
            sends_notices: false,
        });
        assert_eq!(outcome.status(), "5.7.26");
    }

    #[test]
    fn log_text_is_one_ascii_word() {
        assert_eq!(LogText("a b%\r\nя".as_bytes()).to_string(), "a_b__/__");
    }
}
