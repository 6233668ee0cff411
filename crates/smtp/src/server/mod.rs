//! The server's side of a session. The caller feeds it bytes, does what each step asks, and sends
//! [`Session::output`] before it waits for more.

mod auth;
mod command;
mod content;
mod peer;
mod reply;
mod transaction;

use std::io::Write;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use nextmail_ipc::submit::Queued;
use nextmail_mail::{Address, Envelope, Recipient};

pub use auth::{AuthOffer, Credentials, LoginVerdict, Mechanism};
pub use peer::Peer;
pub use reply::Reply;
use transaction::Transaction;

/// RFC 5321 §4.5.3.1.4 asks for 512, and extensions for more.
pub const LONGEST_COMMAND: usize = 4096;

/// Since the last accepted message: commands that are wrong, and those that get nowhere.
const MOST_ERRORS: usize = 20;
const MOST_IDLE_COMMANDS: usize = 200;

/// Recipients of one session that may be refused or put off, for each that a message may have.
const REFUSALS_PER_RECIPIENT: usize = 10;

#[derive(Clone)]
pub struct Config {
    pub greeting: BString,
    pub size_limit: Option<u64>,
    pub most_recipients: usize,
    /// Refused for good, in one session.
    pub most_bad_recipients: usize,
    pub allows_bare_lf: bool,
    /// False where the envelope passes through a program, which would lose the parameters.
    pub offers_dsn: bool,
    /// Takes whatever qmail takes: any address syntax, any parameters, any number of useless commands.
    pub is_lenient: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    NeedInput,
    /// Answer with [`Session::recipient_checked`].
    CheckRecipient {
        sender: Address,
        recipient: Address,
    },
    /// Answer with [`Session::login_checked`].
    CheckLogin(Credentials),
    /// Pass on [`Session::content`], and clear it.
    Content,
    /// Pass on the rest of the content, and answer with [`Session::committed`].
    Commit(Envelope),
    /// Drop whatever content was passed on. If it was refused, the client has this reply.
    Cancel(Option<(Address, Reply)>),
    /// Drop all unread input, do the handshake, and call [`Session::secured`].
    StartTls,
    Close,
}

/// A recipient that the caller accepts.
pub struct Accepted {
    pub address: Address,
    /// The size of the largest message that it can take.
    pub room: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tls {
    Unavailable,
    Offered,
    Active,
}

pub struct Session {
    pub output: Vec<u8>,
    /// With LF line ends, the Received line first.
    pub content: Vec<u8>,
    config: Arc<Config>,
    peer: Peer,
    tls: Tls,
    helo: Option<BString>,
    auth: Option<Box<auth::Auth>>,
    bad_recipients: usize,
    transaction: Option<Transaction>,
    unchecked: Option<Recipient>,
    reading: Reading,
    now: u64,
    /// Since the last accepted message.
    wasted: Wasted,
}

#[derive(Default)]
struct Wasted {
    errors: usize,
    idle_commands: usize,
    recipients: usize,
}

enum Reading {
    Commands,
    /// The last reply has been given.
    Nothing,
    Data,
    /// A refused chunk must still be read, or it would be taken for commands (RFC 3030 §2).
    Chunk {
        left: u64,
        is_last: bool,
        refusal: Option<Reply>,
    },
}

impl Session {
    pub fn new(config: Arc<Config>, peer: Peer, tls: Tls) -> Self {
        Self {
            output: [b"220 ", &config.greeting[..], b" ESMTP\r\n"].concat(),
            content: Vec::new(),
            config,
            peer,
            tls,
            helo: None,
            auth: None,
            bad_recipients: 0,
            transaction: None,
            unchecked: None,
            reading: Reading::Commands,
            now: 0,
            wasted: Wasted::default(),
        }
    }

    /// Returns how much of `input` it used. `now` is Unix time.
    pub fn step(&mut self, input: &[u8], now: u64) -> (usize, Action) {
        self.now = now;
        let mut used = 0;
        loop {
            let (more, action) = match self.reading {
                Reading::Commands => self.read_command(&input[used..]),
                Reading::Nothing => (0, Some(Action::Close)),
                Reading::Data => self.read_data(&input[used..]),
                Reading::Chunk { .. } => self.read_chunk(&input[used..]),
            };
            used += more;
            if let Some(action) = action {
                return (used, action);
            }
        }
    }

    /// How much of a message has come, if one is on its way.
    pub fn received_bytes(&self) -> Option<u64> {
        let size =
            self.transaction.as_ref().filter(|transaction| transaction.has_content()).map(Transaction::size);
        size.or(if matches!(self.reading, Reading::Commands) { None } else { Some(0) })
    }

    pub fn helo(&self) -> Option<&BString> {
        self.helo.as_ref()
    }

    pub fn is_between_messages(&self) -> bool {
        self.transaction.is_none()
    }

    /// Returns the refusal, if the client got one.
    pub fn recipient_checked(&mut self, verdict: Result<Accepted, Reply>) -> Option<Reply> {
        let (recipient, transaction) = self.unchecked.take().zip(self.transaction.as_mut())?;
        let added = verdict.and_then(|accepted| {
            let room = accepted.room_for_content();
            transaction.add(Recipient { address: accepted.address, ..recipient }, room)
        });
        self.bad_recipients += usize::from(matches!(added, Err(Reply { code: 550 | 553, .. })));
        if self.bad_recipients >= self.config.most_bad_recipients {
            self.hang_up(Reply::new(421, "4.7.0", "Too many bad recipients"));
        } else {
            self.say(added.as_ref().err().unwrap_or(&Reply::new(250, "2.1.5", "ok")));
        }
        added.err()
    }

    /// Only the queue makes a `Queued`, so the 250 cannot come early.
    pub fn committed(&mut self, receipt: Result<Queued, Reply>) {
        self.content = Vec::new();
        let reply = receipt.map(|Queued { id, born }| {
            self.wasted = Wasted::default();
            Reply::new(250, "2.0.0", format!("ok {born} qp {id}"))
        });
        self.say(&reply.unwrap_or_else(|refusal| refusal));
    }

    /// RFC 3207 §4.2: nothing that was said in clear counts any more.
    pub fn secured(&mut self) {
        (self.tls, self.helo, self.transaction) = (Tls::Active, None, None);
        self.forget_login();
    }

    pub fn say(&mut self, reply: &Reply) {
        let _ = write!(self.output, "{reply}\r\n");
    }

    fn answer(&mut self, code: u16, status: &'static str, text: &'static str) -> Option<Action> {
        self.say(&Reply::new(code, status, text));
        None
    }

    fn complain(&mut self, reply: Reply) -> Option<Action> {
        self.wasted.errors += 1;
        self.say(&reply);
        None
    }

    fn hang_up(&mut self, reply: Reply) -> Option<Action> {
        self.say(&reply);
        self.reading = Reading::Nothing;
        Some(Action::Close)
    }

    fn reset(&mut self, refusal: Option<Reply>) -> Option<Action> {
        self.content = Vec::new();
        refusal.iter().for_each(|reply| self.say(reply));
        let transaction = self.transaction.take().filter(Transaction::has_content)?;
        Some(Action::Cancel(refusal.map(|reply| (transaction.envelope.sender, reply))))
    }

    fn read_command(&mut self, input: &[u8]) -> (usize, Option<Action>) {
        let Wasted { errors, idle_commands, recipients } = self.wasted;
        let most_recipients = self.config.most_recipients.max(100).saturating_mul(REFUSALS_PER_RECIPIENT);
        let gets_nowhere =
            errors >= MOST_ERRORS || idle_commands >= MOST_IDLE_COMMANDS || recipients >= most_recipients;
        if gets_nowhere && !self.config.is_lenient {
            return (0, self.hang_up(Reply::new(421, "4.7.0", "Too many commands without a message")));
        }
        match input[..input.len().min(LONGEST_COMMAND)].find_byte(b'\n') {
            Some(end) => (end + 1, self.obey(&input[..end])),
            None if input.len() < LONGEST_COMMAND => (0, Some(Action::NeedInput)),
            None => (
                0,
                self.hang_up(Reply::new(500, "5.5.2", format!("The line is over {LONGEST_COMMAND} bytes"))),
            ),
        }
    }

    fn obey(&mut self, line: &[u8]) -> Option<Action> {
        if let Some(awaited) = self.take_awaited_response() {
            return self.auth_response(awaited, line.trim_ascii_end());
        }
        let line = match line.find_byte(0) {
            _ if !self.config.is_lenient => line.trim_ascii_end(),
            // To qmail a NUL ends the line, and blanks may be the end of an address.
            Some(end) => &line[..end],
            None => line.strip_suffix(b"\r").unwrap_or(line),
        };
        let (verb, argument) = line.split_once_str(" ").unwrap_or((line, b""));
        let (verb, argument) = (verb.to_ascii_uppercase(), argument.trim_ascii_start());
        match &verb[..] {
            b"RCPT" => return self.rcpt(argument),
            b"BDAT" => return self.bdat(argument),
            _ => self.wasted.idle_commands += 1,
        }
        match &verb[..] {
            b"HELO" => self.hello(argument, false),
            b"EHLO" => self.hello(argument, true),
            b"MAIL" => self.mail(argument),
            b"DATA" => self.data(),
            b"RSET" => self.answer(250, "2.0.0", "ok").or(self.reset(None)),
            b"NOOP" => self.answer(250, "2.0.0", "ok"),
            b"VRFY" => self.answer(252, "2.5.2", "Send the message, and it will be tried"),
            b"HELP" => self.answer(214, "2.0.0", "This is NextMail; see RFC 5321"),
            b"QUIT" => self.hang_up(Reply::new(221, "2.0.0", self.peer.server_name.to_string())),
            b"STARTTLS" => self.starttls(argument),
            b"AUTH" if self.auth.is_some() => self.auth(argument),
            // A browser has been pointed here, and the body of its request would be run as commands.
            b"GET" | b"POST" | b"PUT" | b"CONNECT" if !self.config.is_lenient => {
                self.hang_up(Reply::new(421, "4.7.0", "This is not a web server"))
            }
            _ => self.complain(Reply::new(502, "5.5.1", "Unknown command")),
        }
    }

    fn hello(&mut self, name: &[u8], is_extended: bool) -> Option<Action> {
        self.helo = Some(name[..name.len().min(255)].into());
        let (greeting, limit) = (&self.config.greeting, self.config.size_limit.unwrap_or(0));
        let starttls = if self.tls == Tls::Offered { "250-STARTTLS\r\n" } else { "" };
        let (auth, dsn) = (self.auth_lines(), if self.config.offers_dsn { "250-DSN\r\n" } else { "" });
        let _ = match is_extended {
            false => write!(self.output, "250 {greeting}\r\n"),
            true => write!(
                self.output,
                "250-{greeting}\r\n{starttls}{auth}250-PIPELINING\r\n250-SIZE {limit}\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n\
                 250-ENHANCEDSTATUSCODES\r\n{dsn}250 CHUNKING\r\n"
            ),
        };
        self.reset(None)
    }

    fn starttls(&mut self, argument: &[u8]) -> Option<Action> {
        match self.tls {
            Tls::Unavailable => self.complain(Reply::new(502, "5.5.1", "TLS is not set up here")),
            Tls::Active => self.complain(Reply::new(503, "5.5.1", "TLS is already in use")),
            Tls::Offered if !argument.is_empty() => {
                self.complain(Reply::new(501, "5.5.4", "STARTTLS takes no argument"))
            }
            Tls::Offered if self.received_bytes().is_some() => {
                self.complain(Reply::new(503, "5.5.1", "Finish the message first"))
            }
            Tls::Offered => self.answer(220, "2.0.0", "Ready for TLS").or(Some(Action::StartTls)),
        }
    }

    /// As in qmail, a second MAIL starts afresh.
    fn mail(&mut self, argument: &[u8]) -> Option<Action> {
        let parsed = command::mail(argument, self.config.is_lenient)
            .and_then(|(envelope, size)| self.check_sender(&envelope.sender).map(|()| (envelope, size)));
        // qmail keeps the transaction through a MAIL that it refuses.
        let cancelled = if self.config.is_lenient && parsed.is_err() { None } else { self.reset(None) };
        match (parsed, self.config.size_limit) {
            (Err(reply), _) => _ = self.complain(reply),
            (Ok((_, size)), Some(limit)) if size > limit && !self.config.is_lenient => {
                self.say(&Reply::too_large(limit))
            }
            (Ok((envelope, size)), _) => {
                self.transaction = Some(Transaction::new(envelope, size));
                self.answer(250, "2.1.0", "ok");
            }
        }
        cancelled
    }

    fn rcpt(&mut self, argument: &[u8]) -> Option<Action> {
        self.wasted.recipients += 1;
        // Not an error of the client's: it may have pipelined many behind a MAIL that was refused.
        let Some(transaction) = self.transaction.as_ref().filter(|transaction| !transaction.has_content())
        else {
            return self.answer(503, "5.5.1", "MAIL comes first");
        };
        // RFC 5321 §4.5.3.1.10: 452, not 552, so that the client sends the rest in another message.
        if transaction.is_full(&self.config) {
            return self.answer(452, "4.5.3", "Too many recipients");
        }
        match command::rcpt(argument, self.config.is_lenient) {
            Ok(recipient) => {
                let (sender, address) = (transaction.envelope.sender.clone(), recipient.address.clone());
                self.unchecked = Some(recipient);
                Some(Action::CheckRecipient { sender, recipient: address })
            }
            Err(reply) => {
                self.say(&reply);
                None
            }
        }
    }
}
