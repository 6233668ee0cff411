//! DATA and BDAT.

use bstr::ByteSlice;
use nextmail_ipc::submit::PIECE_BYTES;

use super::{Action, Reading, Reply, Session, Tls};
use crate::data::Decoded;

/// How far past the size limit a message is still read, so that the client gets its 552.
const MOST_DISCARDED_BYTES: u64 = 256 << 20;

impl Session {
    pub(super) fn data(&mut self) -> Option<Action> {
        let begun = match self.received_bytes() {
            Some(_) => Err(Reply::new(503, "5.5.1", "DATA cannot follow BDAT")),
            None => self.begin_content(),
        };
        match begun {
            Ok(()) => {
                self.output.extend_from_slice(b"354 go ahead\r\n");
                self.reading = Reading::Data;
            }
            Err(reply) => self.say(&reply),
        }
        None
    }

    pub(super) fn bdat(&mut self, argument: &[u8]) -> Option<Action> {
        let (size, ending) = argument.split_once_str(" ").unwrap_or((argument, b""));
        let is_last = ending.trim_ascii().eq_ignore_ascii_case(b"LAST");
        let Some(left) = size.to_str_lossy().parse().ok().filter(|_| is_last || ending.is_empty()) else {
            // With no length there is no telling where the next command starts.
            return self.hang_up(Reply::new(501, "5.5.4", "Write BDAT SIZE or BDAT SIZE LAST"));
        };
        if let Some(limit) =
            self.config.size_limit.filter(|limit| left > limit.saturating_add(MOST_DISCARDED_BYTES))
        {
            return self.hang_up(Reply::too_large(limit));
        }
        let refusal = self.begin_content().err();
        self.wasted.idle_commands += usize::from(left == 0 || refusal.is_some());
        self.reading = Reading::Chunk { left, is_last, refusal };
        None
    }

    fn begin_content(&mut self) -> Result<(), Reply> {
        let transaction = self.transaction.as_ref().ok_or(Reply::new(503, "5.5.1", "MAIL comes first"))?;
        if transaction.envelope.recipients.is_empty() {
            return Err(Reply::new(503, "5.5.1", "RCPT comes first"));
        }
        if !transaction.has_content() {
            let protocol = self.protocol(transaction.envelope.smtputf8);
            self.content =
                self.peer.received_line(self.helo.as_ref(), self.login(), protocol, self.now).into_bytes();
        }
        Ok(())
    }

    /// RFC 3848 and RFC 6531 §4.3. Plain sessions say SMTP even after EHLO, as qmail's do.
    fn protocol(&self, smtputf8: bool) -> &'static str {
        match (smtputf8, self.tls == Tls::Active, self.login().is_some()) {
            (false, false, false) => "SMTP",
            (false, false, true) => "ESMTPA",
            (false, true, false) => "ESMTPS",
            (false, true, true) => "ESMTPSA",
            (true, false, false) => "UTF8SMTP",
            (true, false, true) => "UTF8SMTPA",
            (true, true, false) => "UTF8SMTPS",
            (true, true, true) => "UTF8SMTPSA",
        }
    }

    pub(super) fn read_data(&mut self, input: &[u8]) -> (usize, Option<Action>) {
        let transaction = self.transaction.as_mut().expect("DATA is accepted only in a transaction");
        let (used, decoded) =
            transaction.receive(&self.config, &mut self.content, |decoder, out| decoder.dotted(input, out));
        (used, self.after_content(decoded))
    }

    pub(super) fn read_chunk(&mut self, input: &[u8]) -> (usize, Option<Action>) {
        let Reading::Chunk { left, is_last, refusal } = &mut self.reading else {
            unreachable!("the caller has looked")
        };
        let used = (input.len() as u64).min(*left) as usize;
        *left -= used as u64;
        let (is_whole, is_last) = (*left == 0, *is_last);
        let (decoded, refusal) = match (refusal.clone(), &mut self.transaction) {
            (None, Some(transaction)) => {
                let decoded = transaction.receive_chunk(
                    &self.config,
                    &input[..used],
                    is_whole && is_last,
                    &mut self.content,
                );
                (decoded, transaction.refusal(&self.config))
            }
            (refusal, _) => (Decoded::NeedInput, refusal),
        };
        if !is_whole || decoded == Decoded::BareLf {
            return (used, self.after_content(decoded));
        }
        self.reading = Reading::Commands;
        let action = match refusal {
            Some(_) => self.reset(refusal),
            None if is_last => self.after_content(Decoded::End),
            None => self
                .answer(250, "2.0.0", "ok")
                .or((self.content.len() >= PIECE_BYTES).then_some(Action::Content)),
        };
        (used, action)
    }

    fn after_content(&mut self, decoded: Decoded) -> Option<Action> {
        let size = self.received_bytes().unwrap_or(0);
        match (decoded, self.config.size_limit) {
            (Decoded::BareLf, _) => {
                self.hang_up(Reply::new(451, "4.5.0", "A line ends in a bare LF; SMTP needs CRLF"))
            }
            (Decoded::End, _) => {
                self.reading = Reading::Commands;
                match self.transaction.as_ref()?.refusal(&self.config) {
                    None => Some(Action::Commit(self.transaction.take()?.envelope)),
                    refusal => self.reset(refusal),
                }
            }
            (_, Some(limit)) if size > limit.saturating_add(MOST_DISCARDED_BYTES) => {
                self.hang_up(Reply::too_large(limit))
            }
            _ if self.content.len() >= PIECE_BYTES => Some(Action::Content),
            _ => Some(Action::NeedInput),
        }
    }
}
