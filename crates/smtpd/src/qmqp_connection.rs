//! One QMQP or QMTP connection.

use std::io;
use std::sync::Arc;

use nextmail_ipc::submit::{NotQueued, PIECE_BYTES, Queued};
use nextmail_mail::{Address, Envelope, Recipient};
use nextmail_qmqp::{Event, Fault, Protocol, RequestReader, put_netstring};
use nextmail_smtp::server::{Config, Peer, Reply};
use nextmail_system::{clock, log};
use tokio::time::Instant;

use crate::patience::Awaited;
use crate::policy;
use crate::settings::MOST_RECIPIENTS;
use crate::visit::{self, CONTENT_BUFFER, Stream, Visit};

/// QMQP carries whole mailing lists. These are within what the queue takes.
const MOST_QMQP_RECIPIENTS: usize = 500_000;
const MOST_ENVELOPE_BYTES: usize = 15 << 20;

/// As in qmail, with the suffix of `RELAYCLIENT`.
const LONGEST_QMTP_RECIPIENT: usize = 999;

const DONE: u8 = 0;
const REFUSED: u8 = 100;
const TROUBLE: u8 = 111;

struct Connection {
    visit: Visit,
    protocol: Protocol,
    config: Arc<Config>,
    peer: Peer,
    content: Vec<u8>,
    output: Vec<u8>,
    message: Message,
}

enum Answer {
    Queued,
    Refused,
}

#[derive(Default)]
struct Message {
    envelope: Envelope,
    size: u64,
    envelope_bytes: usize,
    /// Once there is one, nothing more is kept.
    refusal: Option<Reply>,
    /// QMTP's recipients in order, each with its own refusal, if any.
    verdicts: Vec<Option<Reply>>,
}

/// Returns the exit status that qmail's server would have.
pub async fn serve(
    visit: Visit,
    protocol: Protocol,
    config: Arc<Config>,
    peer: Peer,
    mut stream: impl Stream,
) -> u8 {
    let (content, output, message) = Default::default();
    let mut connection = Connection { visit, protocol, config, peer, content, output, message };
    match connection.converse(&mut stream).await {
        Ok(code) => code,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => TROUBLE,
        Err(_) => DONE,
    }
}

impl Connection {
    async fn converse(&mut self, stream: &mut impl Stream) -> io::Result<u8> {
        let (mut reader, mut patience) = (RequestReader::new(self.protocol), self.visit.patience());
        let (mut input, mut received) = (Vec::with_capacity(CONTENT_BUFFER), 0);
        let (code, cause) = 'connection: loop {
            self.visit.flush(stream, &mut self.output).await?;
            let may_stop = reader.is_between_requests();
            let awaited = if may_stop { Awaited::Command } else { Awaited::Content { received } };
            let deadlines = patience.deadlines(awaited, Instant::now());
            input.clear();
            if let Some(farewell) = self.visit.read(stream, &mut input, deadlines, may_stop).await? {
                break (TROUBLE, farewell.to_string());
            }
            received += input.len() as u64;
            let mut rest = &input[..];
            while !rest.is_empty() {
                match self.step(&mut reader, &mut rest).await {
                    Ok(None) => continue,
                    Ok(Some(Answer::Queued)) => patience.message_committed(Instant::now()),
                    Ok(Some(Answer::Refused)) => patience.message_cancelled(),
                    Err(fault @ Fault::Malformed) => break 'connection (REFUSED, fault.to_string()),
                    Err(fault @ Fault::TooLarge) => break 'connection (TROUBLE, fault.to_string()),
                }
                self.visit.flush(stream, &mut self.output).await?;
                if self.protocol == Protocol::Qmqp {
                    return Ok(if self.visit.client.is_trusted() { DONE } else { REFUSED });
                }
                received = 0;
            }
        };
        log::note(format_args!("{} dropped: {cause}", self.visit.client));
        visit::linger(stream).await;
        Ok(code)
    }

    /// Returns the answer, if a request has ended.
    async fn step(&mut self, reader: &mut RequestReader, input: &mut &[u8]) -> Result<Option<Answer>, Fault> {
        let before = self.content.len();
        match reader.step(input, &mut self.content)? {
            Event::NeedInput => {}
            Event::Begin => self.begin(),
            Event::Content => self.take_content(self.content.len() - before).await,
            Event::Sender(Some(sender)) => self.message.envelope.sender = sender,
            Event::Sender(None) => {
                let status = if self.protocol == Protocol::Qmqp { "5.1.3" } else { "5.1.7" };
                self.refuse(Reply::new(553, status, "the sender is too long or has a NUL byte"))
            }
            Event::Recipient(address) if self.protocol == Protocol::Qmqp => self.take_recipient(address),
            Event::Recipient(address) => self.check_recipient(address).await?,
            Event::End => return Ok(Some(self.finish().await)),
        }
        Ok(None)
    }

    fn refuse(&mut self, reply: Reply) {
        self.message.refusal.get_or_insert(reply);
        self.visit.cancel();
    }

    fn begin(&mut self) {
        let name = self.visit.client.service.name().to_ascii_uppercase();
        self.content = self.peer.received_line(None, None, &name, clock::now()).into_bytes();
        // It is read to the end all the same: a client hears nothing until it has sent everything.
        if self.protocol == Protocol::Qmqp && !self.visit.client.is_trusted() {
            self.refuse(Reply::new(553, "5.7.1", "this client has not been allowed to use QMQP"));
        }
    }

    async fn take_content(&mut self, added: usize) {
        self.message.size += added as u64;
        let limit = self.config.size_limit.filter(|_| self.protocol == Protocol::Qmtp);
        if let Some(limit) = limit.filter(|&limit| self.message.size > limit) {
            self.refuse(Reply::too_large(limit));
        }
        if self.message.refusal.is_some() {
            self.content.clear();
        } else if self.content.len() >= PIECE_BYTES {
            self.visit.send(&mut self.content).await;
        }
    }

    /// QMQP has one reply for all, and so checks none.
    fn take_recipient(&mut self, address: Option<Address>) {
        let Some(address) = address else { return self.refuse(bad_address()) };
        let Message { envelope, envelope_bytes, refusal: None, .. } = &mut self.message else { return };
        *envelope_bytes += address.as_bytes().len();
        envelope.recipients.push(Recipient { address, ..Recipient::default() });
        if envelope.recipients.len() > MOST_QMQP_RECIPIENTS || *envelope_bytes > MOST_ENVELOPE_BYTES {
            self.refuse(Reply::new(552, "5.5.3", "there are too many recipients"));
        }
    }

    async fn check_recipient(&mut self, address: Option<Address>) -> Result<(), Fault> {
        if self.message.verdicts.len() == MOST_RECIPIENTS {
            return Err(Fault::TooLarge);
        }
        let suffix = self.visit.client.relay_suffix().unwrap_or_default().len();
        let address = address.filter(|address| address.as_bytes().len() + suffix <= LONGEST_QMTP_RECIPIENT);
        let Message { envelope, size, envelope_bytes, verdicts, .. } = &mut self.message;
        let verdict = match &address {
            None => Err(bad_address()),
            Some(_) if self.config.is_full(envelope.recipients.len(), *envelope_bytes) => {
                Err(Reply::new(452, "4.5.3", "there are too many recipients"))
            }
            Some(address) => match policy::check(&self.visit, address.clone()).await {
                Ok(accepted) if accepted.room_for_content() < *size => Err(Reply::mailbox_full()),
                verdict => verdict,
            },
        };
        verdicts.push(verdict.as_ref().err().cloned());
        match verdict {
            Ok(accepted) => {
                *envelope_bytes += accepted.address.as_bytes().len();
                envelope.recipients.push(Recipient { address: accepted.address, ..Recipient::default() })
            }
            Err(reply) => self.visit.log_refusal(&envelope.sender, address.as_ref(), &reply),
        }
        Ok(())
    }

    async fn finish(&mut self) -> Answer {
        let Message { envelope, refusal, mut verdicts, .. } = std::mem::take(&mut self.message);
        if self.protocol == Protocol::Qmqp {
            verdicts.push(None);
        }
        let receipt = match refusal {
            None if verdicts.contains(&None) => Some(self.visit.commit(&self.content, envelope).await),
            refusal => {
                refusal.inspect(|reply| self.visit.log_refusal(&envelope.sender, None, reply)).map(Err)
            }
        };
        self.visit.cancel();
        let answer = if matches!(receipt, Some(Ok(_))) { Answer::Queued } else { Answer::Refused };
        let shared = receipt.map(|receipt| match receipt {
            Ok(Queued { id, born }) => format!("Kok {born} qp {id}"),
            Err(refusal) => refusal.in_qmail_form(),
        });
        for reply in
            verdicts.iter().filter_map(|own| own.as_ref().map(Reply::in_qmail_form).or(shared.clone()))
        {
            put_netstring(&mut self.output, reply.as_bytes());
        }
        answer
    }
}

fn bad_address() -> Reply {
    Reply::new(553, "5.1.3", NotQueued::BadAddress.to_string())
}
