//! A connection to the next hop, from its greeting to where a transaction can begin.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_mail::{Outcome, RemoteReply, Verdict};
use nextmail_smtp::client::{Extensions, Reply};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::RemoteSettings;
use crate::dns::Candidate;
use crate::login::Login;
use crate::routes::Relay;
use crate::tls::Security;

/// RFC 5321 §4.5.3.2.1. A server that is silent for longer before MAIL is passed over for the next.
const LONGEST_GREETING: Duration = Duration::from_secs(300);
const QUIT_WAIT: Duration = Duration::from_secs(1);

/// RFC 8314 §3.3: TLS comes before the greeting.
const IMPLICIT_TLS_PORT: u16 = 465;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub struct Connection {
    pub address: SocketAddr,
    pub terms: Terms,
    pub opened: Instant,
    /// Whether a transaction has begun on it.
    pub was_used: bool,
    pub extensions: Extensions,
    /// What the server calls itself.
    pub server_name: BString,
    /// The name that we reached it by.
    host: String,
    stream: Box<dyn Stream>,
    input: Vec<u8>,
    timeout: Duration,
}

/// How a connection is set up. It carries only mail that asks for the same.
#[derive(Clone, PartialEq)]
pub struct Terms {
    source: Option<IpAddr>,
    security: Security,
    login: Option<Login>,
}

impl Terms {
    pub fn new(
        settings: &RemoteSettings,
        candidate: &Candidate,
        relay: Option<&Relay>,
    ) -> Result<Self, Outcome> {
        let (ip, login) = (candidate.address.ip(), relay.and_then(|relay| relay.login.clone()));
        let source = settings.source_for(ip).map_err(|cause| unreachable(candidate, cause))?;
        let security = settings.tls.security(&candidate.name, login.is_some() && !ip.is_loopback());
        Ok(Self { source, security, login })
    }
}

pub enum NotOpened {
    TimedOut(Outcome),
    /// TLS failed where clear text would do.
    OptionalTls,
    Other(Outcome),
}

fn unreachable(Candidate { name, address, .. }: &Candidate, cause: impl Display) -> Outcome {
    Outcome::deferral("4.4.1", format_args!("Cannot connect to {name} at {address}: {cause}."))
}

fn insecure(Candidate { name, address, .. }: &Candidate, cause: impl Display) -> NotOpened {
    let reason = format_args!("Mail for {name} at {address} must go over TLS, which failed: {cause}.");
    NotOpened::Other(Outcome::deferral("4.7.5", reason))
}

async fn dial(address: SocketAddr, source: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(source) = source {
        let named = |error| io::Error::other(format!("cannot use {source} of control/outgoingip: {error}"));
        socket.bind((source, 0).into()).map_err(named)?;
    }
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

impl Connection {
    /// `may_start_tls` matters only where TLS is optional.
    pub async fn open(
        settings: &RemoteSettings,
        candidate: &Candidate,
        terms: &Terms,
        may_start_tls: bool,
    ) -> Result<Self, NotOpened> {
        let stream = timeout(settings.connect_timeout, dial(candidate.address, terms.source))
            .await
            .map_err(|_| NotOpened::TimedOut(unreachable(candidate, "it timed out")))?
            .map_err(|error| NotOpened::Other(unreachable(candidate, error)))?;
        let mut connection = Self {
            stream: Box::new(stream),
            address: candidate.address,
            terms: terms.clone(),
            opened: Instant::now(),
            was_used: false,
            extensions: Extensions::default(),
            server_name: BString::default(),
            host: candidate.name.clone(),
            input: Vec::new(),
            timeout: settings.reply_timeout.min(LONGEST_GREETING),
        };
        let failed = |error| insecure(candidate, error);
        let tls = settings.tls.connector(&terms.security).map_err(failed)?;
        if candidate.address.port() == IMPLICIT_TLS_PORT {
            connection = connection.handshake(&tls).await.map_err(failed)?;
            connection.greet(&settings.helo).await.map_err(NotOpened::Other)?;
        } else {
            connection.greet(&settings.helo).await.map_err(NotOpened::Other)?;
            connection = match terms.security {
                Security::Verified { .. } => {
                    connection.start_tls(&tls, &settings.helo).await.map_err(failed)?
                }
                Security::Optional if may_start_tls && connection.extensions.starttls => {
                    connection.start_tls(&tls, &settings.helo).await.map_err(|_| NotOpened::OptionalTls)?
                }
                Security::Optional | Security::Clear => connection,
            };
        }
        if let Some(login) = &terms.login
            && let Err(outcome) = login.present(&mut connection).await
        {
            connection.quit().await;
            return Err(NotOpened::Other(outcome));
        }
        connection.timeout = settings.reply_timeout;
        Ok(connection)
    }

    /// Even a 5xx defers here, as in qmail: it speaks of the host, not of the message.
    async fn greet(&mut self, helo: &[u8]) -> Result<(), Outcome> {
        let greeting = self.reply().await.map_err(|error| self.lost(&error))?;
        if !greeting.is_positive() {
            return Err(self.outcome(Verdict::Deferral, "did not greet us", &greeting));
        }
        self.hello(helo).await
    }

    async fn hello(&mut self, name: &[u8]) -> Result<(), Outcome> {
        let mut reply =
            self.ask(&[b"EHLO ", name, b"\r\n"].concat()).await.map_err(|error| self.lost(&error))?;
        self.extensions = if reply.is_positive() { Extensions::parse(&reply) } else { Extensions::default() };
        // RFC 5321 §3.2: a server from before ESMTP.
        if reply.code >= 500 {
            reply = self.ask(&[b"HELO ", name, b"\r\n"].concat()).await.map_err(|error| self.lost(&error))?;
        }
        self.server_name = reply.server_name().into();
        if reply.is_positive() {
            Ok(())
        } else {
            Err(self.outcome(Verdict::Deferral, "does not like our name", &reply))
        }
    }

    /// A refusal leaves the connection in clear text, if the terms allow that.
    async fn start_tls(mut self, tls: &TlsConnector, helo: &[u8]) -> io::Result<Self> {
        if !self.extensions.starttls {
            return Err(io::Error::other("it does not offer STARTTLS"));
        }
        match self.ask(b"STARTTLS\r\n").await?.code {
            220 => {}
            code if code != 421 && self.terms.security == Security::Optional => return Ok(self),
            code => return Err(io::Error::other(format!("it answered STARTTLS with {code}"))),
        }
        let mut secured = self.handshake(tls).await?;
        secured.hello(helo).await.map_err(|_| io::Error::other("it did not take EHLO afterwards"))?;
        Ok(secured)
    }

    async fn handshake(mut self, tls: &TlsConnector) -> io::Result<Self> {
        // Whatever came before came in clear.
        self.input.clear();
        let name = ServerName::try_from(self.host.clone()).unwrap_or(self.address.ip().into());
        self.stream = Box::new(timeout(self.timeout, tls.connect(name, self.stream)).await??);
        Ok(self)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(self.timeout, async { self.stream.write_all(bytes).await.and(self.stream.flush().await) })
            .await?
    }

    pub async fn reply(&mut self) -> io::Result<Reply> {
        let read = async {
            loop {
                if let Some((reply, used)) =
                    Reply::parse(&self.input).map_err(|_| io::Error::other("it does not speak SMTP"))?
                {
                    self.input.drain(..used);
                    return Ok(reply);
                }
                self.input.reserve(1024);
                if self.stream.read_buf(&mut self.input).await? == 0 {
                    return Err(io::Error::other("it hung up"));
                }
            }
        };
        timeout(self.timeout, read).await?
    }

    pub async fn ask(&mut self, command: &[u8]) -> io::Result<Reply> {
        self.send(command).await?;
        self.reply().await
    }

    /// Whether the server has said nothing that was not asked for.
    pub fn is_in_step(&self) -> bool {
        self.input.is_empty()
    }

    pub async fn quit(mut self) {
        let _ =
            timeout(QUIT_WAIT, async { self.ask(b"QUIT\r\n").await.and(self.stream.shutdown().await) }).await;
    }

    /// The wording is qmail's, which log readers match.
    pub fn outcome(&self, verdict: Verdict, what: &str, reply: &Reply) -> Outcome {
        let text =
            [format!("{} {what}.\nRemote host said: ", self.address.ip()).as_bytes(), &reply.text, b"\n"]
                .concat();
        let remote = RemoteReply {
            host: self.host.as_str().into(),
            reply: reply.text.clone(),
            sends_notices: self.extensions.dsn,
        };
        Outcome { verdict, text: text.into(), remote: Some(remote) }
    }

    pub fn lost(&self, error: &io::Error) -> Outcome {
        let cause =
            if error.kind() == io::ErrorKind::TimedOut { "it timed out".into() } else { error.to_string() };
        Outcome::deferral("4.4.2", format_args!("The connection to {} was lost: {cause}.", self.address.ip()))
    }
}
