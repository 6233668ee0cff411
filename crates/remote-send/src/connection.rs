//! A connection to the next hop, from its greeting to where a transaction can begin.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_mail::{Outcome, RemoteReply, Verdict};
use nextmail_smtp::client::{Extensions, Reply};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::RemoteSettings;
use crate::dns::Candidate;

/// RFC 5321 §4.5.3.2.1. A server that is silent for longer before MAIL is passed over for the next.
const LONGEST_GREETING: Duration = Duration::from_secs(300);
const QUIT_WAIT: Duration = Duration::from_secs(1);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub struct Connection {
    pub address: SocketAddr,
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

pub enum NotOpened {
    TimedOut(Outcome),
    Tls,
    Other(Outcome),
}

impl Connection {
    /// Uses STARTTLS if there is a connector and the server offers it.
    pub async fn open(
        settings: &RemoteSettings,
        candidate: &Candidate,
        tls: Option<&TlsConnector>,
    ) -> Result<Self, NotOpened> {
        let (address, host) = (candidate.address, candidate.name.clone());
        let unreachable = |cause: &dyn std::fmt::Display| {
            Outcome::deferral("4.4.1", format_args!("Cannot connect to {host} at {address}: {cause}."))
        };
        let stream = match timeout(settings.connect_timeout, TcpStream::connect(address)).await {
            Ok(stream) => stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)),
            Err(_) => return Err(NotOpened::TimedOut(unreachable(&"it timed out"))),
        };
        let mut connection = Self {
            stream: Box::new(stream.map_err(|error| NotOpened::Other(unreachable(&error)))?),
            address,
            opened: Instant::now(),
            was_used: false,
            extensions: Extensions::default(),
            server_name: BString::default(),
            host,
            input: Vec::new(),
            timeout: settings.reply_timeout.min(LONGEST_GREETING),
        };
        connection.greet(&settings.helo).await.map_err(NotOpened::Other)?;
        if let Some(tls) = tls.filter(|_| connection.extensions.starttls) {
            connection = connection.start_tls(tls, &settings.helo).await.ok_or(NotOpened::Tls)?;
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

    /// `None` if the connection is spoilt.
    async fn start_tls(mut self, tls: &TlsConnector, helo: &[u8]) -> Option<Self> {
        match self.ask(b"STARTTLS\r\n").await.ok()?.code {
            220 => {}
            421 => return None,
            _ => return Some(self),
        }
        // Whatever came behind the 220 came in clear.
        self.input.clear();
        let name = ServerName::try_from(self.host.clone()).unwrap_or(self.address.ip().into());
        self.stream = Box::new(timeout(self.timeout, tls.connect(name, self.stream)).await.ok()?.ok()?);
        self.hello(helo).await.ok().map(|()| self)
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
