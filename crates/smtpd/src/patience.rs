//! How long a client is waited for. Sending a byte now and then does not buy more time.

use std::time::Duration;

use tokio::time::Instant;

/// For a TLS handshake, for the rest of a command that has begun, and for the client to read a reply.
pub const PROMPT: Duration = Duration::from_secs(30);

/// What a stranger gets in place of `timeoutsmtpd` while the server is nearly full.
pub const CROWDED_WAIT: Duration = Duration::from_secs(10);

/// A message gets `timeoutsmtpd`, and a second more for each this many bytes.
const SLOWEST_BYTES_PER_SECOND: u64 = 1000;

pub struct Patience {
    timeout: Duration,
    /// As in qmail: every wait is the whole timeout.
    is_lenient: bool,
    /// The greeting, or the end of the last whole message.
    commands_began: Instant,
    line_began: Option<Instant>,
    message_began: Option<Instant>,
}

/// What the client is expected to send next.
pub enum Awaited {
    Command,
    RestOfLine { is_new: bool },
    Content { received: u64 },
}

pub struct Deadlines {
    pub usual: Instant,
    pub crowded: Instant,
}

impl Patience {
    pub fn new(timeout: Duration, is_lenient: bool, now: Instant) -> Self {
        Self { timeout, is_lenient, commands_began: now, line_began: None, message_began: None }
    }

    pub fn message_committed(&mut self, now: Instant) {
        *self = Self::new(self.timeout, self.is_lenient, now);
    }

    pub fn message_cancelled(&mut self) {
        self.message_began = None;
    }

    pub fn deadlines(&mut self, awaited: Awaited, now: Instant) -> Deadlines {
        let (line_began, message_began) = (self.line_began.take(), self.message_began.take());
        let (mut usual, mut crowded) = (now + self.timeout, self.commands_began + PROMPT);
        match awaited {
            _ if self.is_lenient => {}
            Awaited::Command => {}
            Awaited::RestOfLine { is_new } => {
                let began = *self.line_began.insert(line_began.filter(|_| !is_new).unwrap_or(now));
                usual = usual.min(began + PROMPT);
            }
            Awaited::Content { received } => {
                let began = *self.message_began.insert(message_began.unwrap_or(now));
                let earned = Duration::from_secs(received / SLOWEST_BYTES_PER_SECOND);
                usual = usual.min(began + self.timeout + earned);
                crowded = began + CROWDED_WAIT + earned;
            }
        }
        Deadlines { usual, crowded: crowded.min(now + CROWDED_WAIT) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(1200);

    #[test]
    fn trickling_a_command_does_not_move_its_deadline() {
        let start = Instant::now();
        let mut patience = Patience::new(TIMEOUT, false, start);
        patience.deadlines(Awaited::RestOfLine { is_new: true }, start);
        let later = start + Duration::from_secs(25);
        assert_eq!(patience.deadlines(Awaited::RestOfLine { is_new: false }, later).usual, start + PROMPT);
        assert_eq!(patience.deadlines(Awaited::RestOfLine { is_new: true }, later).usual, later + PROMPT);
    }

    #[test]
    fn only_messages_keep_a_place_in_a_crowd() {
        let start = Instant::now();
        let mut patience = Patience::new(TIMEOUT, false, start);
        let later = start + Duration::from_secs(25);
        assert_eq!(patience.deadlines(Awaited::Command, later).crowded, start + PROMPT);
        patience.message_committed(later);
        assert_eq!(patience.deadlines(Awaited::Command, later).crowded, later + CROWDED_WAIT);
    }
}
