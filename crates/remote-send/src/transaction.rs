//! One message over one connection, to the recipients that have no outcome yet.

use std::io;

use nextmail_ipc::delivery::RemoteJob;
use nextmail_mail::{Outcome, Verdict};
use nextmail_smtp::client::Reply;
use nextmail_smtp::data::Encoder;

use crate::connection::Connection;
use crate::content::Content;

const CLOSING: u16 = 421;

/// RFC 5321 §4.5.3.1.10: the second is RFC 821's. If it means a full mailbox, it comes again.
const TOO_MANY_RECIPIENTS: [u16; 2] = [452, 552];

pub enum Ended {
    /// The server answered for each recipient, but for those it asked to have sent again.
    Settled { is_reusable: bool },
    /// It has not taken the message, so another connection or host may be tried.
    Failed(Outcome),
}

pub struct Transaction<'a, 'b> {
    pub job: &'a RemoteJob,
    pub content: &'a mut Content<'b>,
    pub outcomes: Vec<Option<Outcome>>,
    /// Whether a server said yes to each RCPT, where one has answered it.
    pub rcpt_taken: Vec<Option<bool>>,
}

impl<'a, 'b> Transaction<'a, 'b> {
    pub fn new(job: &'a RemoteJob, content: &'a mut Content<'b>) -> Self {
        let count = job.envelope.recipients.len();
        Self { job, content, outcomes: vec![None; count], rcpt_taken: vec![None; count] }
    }

    pub fn is_done(&self) -> bool {
        self.outcomes.iter().all(Option::is_some)
    }

    pub async fn run(&mut self, connection: &mut Connection) -> Ended {
        self.converse(connection).await.unwrap_or_else(|error| Ended::Failed(connection.lost(&error)))
    }

    async fn converse(&mut self, connection: &mut Connection) -> io::Result<Ended> {
        let (envelope, extensions) = (&self.job.envelope, connection.extensions);
        let is_carried = |&index: &usize| {
            extensions.can_carry(&envelope.sender)
                && extensions.can_carry(&envelope.recipients[index].address)
        };
        let open = (0..self.outcomes.len()).filter(|&index| self.outcomes[index].is_none());
        let (offered, uncarried): (Vec<_>, Vec<_>) = open.partition(is_carried);
        let reason = format_args!(
            "{} lacks SMTPUTF8, which an address with a non-ASCII name needs.",
            connection.address.ip()
        )
        .to_string();
        self.settle(&uncarried, &Outcome::failure("5.6.7", reason));
        if offered.is_empty() {
            return Ok(Ended::Settled { is_reusable: true });
        }

        let recipients: Vec<_> = offered.iter().map(|&index| &envelope.recipients[index]).collect();
        let mut commands =
            vec![extensions.mail(envelope, &recipients, self.content.size, self.job.eight_bit)];
        commands.extend(recipients.iter().map(|recipient| extensions.rcpt(envelope, recipient)));
        commands.push(b"DATA\r\n".to_vec());
        if extensions.pipelining {
            connection.send(&commands.concat()).await?;
            commands.iter_mut().for_each(Vec::clear);
        }

        let reply = connection.ask(&commands[0]).await?;
        let was_used = std::mem::replace(&mut connection.was_used, true);
        if !reply.is_positive() {
            let what = "does not like sender";
            // It may be a parting word to an old connection, so only a new one can bounce the message.
            return Ok(match was_used {
                true => Ended::Failed(connection.outcome(Verdict::Deferral, what, &reply)),
                false => self.refused(connection, &offered, what, &reply),
            });
        }
        let (mut accepted, mut put_off) = (Vec::new(), Vec::new());
        for (&index, command) in offered.iter().zip(&commands[1..]) {
            let reply = connection.ask(command).await?;
            let outcome =
                || connection.outcome(verdict(connection, &reply), "does not like recipient", &reply);
            self.rcpt_taken[index] = (reply.code != CLOSING).then_some(reply.is_positive());
            match reply.code {
                200..300 => accepted.push(index),
                CLOSING => return Ok(Ended::Failed(outcome())),
                code if TOO_MANY_RECIPIENTS.contains(&code) && !accepted.is_empty() => {
                    put_off.push((index, Outcome { verdict: Verdict::Deferral, ..outcome() }));
                }
                _ => self.outcomes[index] = Some(outcome()),
            }
        }
        let data = &commands[commands.len() - 1];
        if accepted.is_empty() {
            // RFC 2920 §3.1: a server may accept a pipelined DATA even so.
            if extensions.pipelining && connection.reply().await?.code == 354 {
                connection.ask(b".\r\n").await?;
            }
            return Ok(Ended::Settled { is_reusable: connection.ask(b"RSET\r\n").await?.is_positive() });
        }
        let reply = connection.ask(data).await?;
        if reply.code != 354 {
            return Ok(self.refused(connection, &accepted, "failed on DATA command", &reply));
        }

        self.send_content(connection).await?;
        let (outcome, is_reusable) = match connection.reply().await {
            Ok(reply) if reply.is_positive() => {
                (connection.outcome(Verdict::Success, "accepted message", &reply), true)
            }
            Ok(reply) => (
                connection.outcome(verdict(connection, &reply), "failed after I sent the message", &reply),
                reply.code != CLOSING,
            ),
            // It may have the message, so no other host is tried now.
            Err(error) => {
                let mut outcome = connection.lost(&error);
                outcome.text.extend(b"The whole message had been sent, so a duplicate is possible.\n");
                (outcome, false)
            }
        };
        self.settle(&accepted, &outcome);
        // RFC 5321 §4.5.3.1.10: the rest go in another transaction, if this one got anywhere.
        if outcome.verdict != Verdict::Success {
            put_off.into_iter().for_each(|(index, outcome)| self.outcomes[index] = Some(outcome));
        }
        Ok(Ended::Settled { is_reusable })
    }

    async fn send_content(&mut self, connection: &mut Connection) -> io::Result<()> {
        let (mut encoder, mut wire, mut offset) = (Encoder::default(), Vec::new(), 0);
        while offset < self.content.size {
            connection.send(&wire).await?;
            wire.clear();
            let chunk = self.content.chunk(offset).await?;
            wire.reserve(chunk.len() + chunk.len() / 16);
            encoder.write(chunk, &mut wire);
            offset += chunk.len() as u64;
        }
        encoder.finish(&mut wire);
        connection.send(&wire).await
    }

    fn refused(&mut self, connection: &Connection, recipients: &[usize], what: &str, reply: &Reply) -> Ended {
        let outcome = connection.outcome(verdict(connection, reply), what, reply);
        if outcome.verdict == Verdict::Deferral {
            return Ended::Failed(outcome);
        }
        self.settle(recipients, &outcome);
        Ended::Settled { is_reusable: false }
    }

    fn settle(&mut self, recipients: &[usize], outcome: &Outcome) {
        recipients.iter().for_each(|&index| self.outcomes[index] = Some(outcome.clone()));
    }
}

fn verdict(connection: &Connection, refusal: &Reply) -> Verdict {
    // RFC 3207 §4: it wants the TLS that it still offers, and which failed only this time.
    let lacks_tls = refusal.code == 530 && connection.extensions.starttls;
    if refusal.code >= 500 && !lacks_tls { Verdict::Failure } else { Verdict::Deferral }
}
