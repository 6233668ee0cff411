//! One client's connection: its bytes, its deadlines and its log lines.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nextmail_mail::{Address, Envelope, LogText};
use nextmail_smtp::server::{Action, Peer, Reply, Session, Tls};
use nextmail_system::{clock, log};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::patience::{Awaited, CROWDED_WAIT, Deadlines, PROMPT, Patience};
use crate::policy::{self, Client};
use crate::queueing::Queueing;
use crate::{Server, SmtpdSettings};

const COMMAND_BUFFER: usize = 2 << 10;
const CONTENT_BUFFER: usize = 64 << 10;

struct Connection {
    server: &'static Server,
    settings: Arc<SmtpdSettings>,
    client: Client,
    session: Session,
    stopping: watch::Receiver<bool>,
}

pub async fn serve(
    server: &'static Server,
    settings: Arc<SmtpdSettings>,
    mut client: Client,
    mut stream: TcpStream,
) {
    client.server_ip = stream.local_addr().ok().map(|address| address.ip().to_canonical());
    let peer =
        Peer { client_address: client.ip.to_string(), client_name: None, server_name: settings.me.clone() };
    let tls = if server.certificates.has_any() { Tls::Offered } else { Tls::Unavailable };
    let session = Session::new(settings.session.clone(), peer, tls);
    let mut connection =
        Connection { server, settings, client, session, stopping: server.stopping.subscribe() };
    if let Ok(Action::StartTls) = connection.converse(&mut stream).await {
        // Boxed, so that a session without TLS does not carry its state.
        Box::pin(connection.converse_securely(stream)).await;
    }
}

impl Connection {
    async fn converse_securely(&mut self, stream: TcpStream) {
        let handshake = self.server.certificates.acceptor(self.settings.issues_tls_tickets).accept(stream);
        match timeout(PROMPT, handshake).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(mut stream) => {
                self.session.secured();
                if self.converse(&mut stream).await.is_ok() {
                    let _ = timeout(PROMPT, stream.shutdown()).await;
                }
            }
            Err(error) => log::note(format_args!("{} TLS failed: {error}", self.client.ip)),
        }
    }

    /// Until `StartTls` or `Close`. Unread input ends with this call, so none crosses into TLS.
    async fn converse(&mut self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Action> {
        let mut queueing = Queueing::new(&self.server.queue_links, self.client.origin());
        let (mut input, mut used) = (Vec::with_capacity(COMMAND_BUFFER), 0);
        let mut patience = Patience::new(self.settings.timeout, Instant::now());
        loop {
            let (more, action) = self.session.step(&input[used..], clock::now());
            used += more;
            match action {
                Action::NeedInput => {
                    input.drain(..used);
                    self.flush(stream).await?;
                    let (awaited, buffer) = match self.session.received_bytes() {
                        Some(received) => (Awaited::Content { received }, CONTENT_BUFFER),
                        None if input.is_empty() => (Awaited::Command, COMMAND_BUFFER),
                        None => (Awaited::RestOfLine { is_new: used > 0 }, COMMAND_BUFFER),
                    };
                    let deadlines = patience.deadlines(awaited, Instant::now());
                    input.reserve(buffer.saturating_sub(input.len()).max(512));
                    used = 0;
                    if let Some(farewell) = self.read(stream, &mut input, deadlines).await? {
                        self.session.say(&farewell);
                        return self.close(stream).await;
                    }
                }
                Action::CheckRecipient { sender, recipient } => {
                    let verdict =
                        policy::check(self.server, &self.settings, &self.client, &sender, recipient.clone())
                            .await;
                    if let Some(reply) = self.session.recipient_checked(verdict) {
                        self.log_refusal(&sender, Some(&recipient), &reply);
                    }
                }
                Action::Content => {
                    queueing.send(&self.session.content).await;
                    self.session.content.clear();
                }
                Action::Commit(envelope) => {
                    self.commit(&mut queueing, envelope).await;
                    patience.message_committed(Instant::now());
                }
                Action::Cancel(refusal) => {
                    patience.message_cancelled();
                    queueing.cancel();
                    refusal.iter().for_each(|(sender, reply)| self.log_refusal(sender, None, reply));
                }
                Action::StartTls => return self.flush(stream).await.map(|()| action),
                Action::Close => return self.close(stream).await,
            }
        }
    }

    /// Returns a last reply if the client is not to be waited for any longer.
    async fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        input: &mut Vec<u8>,
        mut deadlines: Deadlines,
    ) -> io::Result<Option<Reply>> {
        let may_stop = self.session.is_between_messages();
        loop {
            tokio::select! {
                biased;
                _ = self.stopping.wait_for(|&is_stopping| is_stopping), if may_stop => {}
                amount = stream.read_buf(input) => {
                    return if amount? == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(None) };
                }
                () = sleep_until(deadlines.usual.min(deadlines.crowded)) => {}
            }
            if may_stop && *self.stopping.borrow() {
                return Ok(Some(Reply::new(421, "4.3.2", "Shutting down; try again later")));
            }
            if Instant::now() >= deadlines.usual
                || !self.client.is_trusted && self.server.admission.is_crowded(&self.settings)
            {
                return Ok(Some(Reply::new(451, "4.4.2", "Timed out")));
            }
            deadlines.crowded = Instant::now() + CROWDED_WAIT;
        }
    }

    async fn flush(&mut self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if !self.session.output.is_empty() {
            let output = &self.session.output;
            timeout(PROMPT, async { stream.write_all(output).await.and(stream.flush().await) }).await??;
            self.session.output.clear();
        }
        Ok(())
    }

    async fn close(&mut self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Action> {
        let last =
            self.session.output.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let is_quit = last.starts_with(b"221");
        if !is_quit {
            log::note(format_args!("{} dropped: {}", self.client.ip, String::from_utf8_lossy(last)));
        }
        self.flush(stream).await?;
        if !is_quit {
            // Closing on unread input resets the connection, which can destroy the reply on its way.
            let linger = async {
                stream
                    .shutdown()
                    .await
                    .and(tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await)
            };
            let _ = timeout(Duration::from_secs(1), linger).await;
        }
        Ok(Action::Close)
    }

    async fn commit(&mut self, queueing: &mut Queueing<'_>, envelope: Envelope) {
        let (sender, count) = (envelope.sender.clone(), envelope.recipients.len());
        let receipt = queueing.commit(&self.session.content, envelope).await;
        let (ip, from) = (self.client.ip, LogText(sender.as_bytes()));
        match &receipt {
            Ok(queued) => {
                log::note(format_args!("{ip} queued msg {} from <{from}> recipients {count}", queued.id))
            }
            Err(refusal) => log::note(format_args!("{ip} refused from <{from}>: {refusal}")),
        }
        self.session.committed(receipt.map_err(Reply::from));
    }

    fn log_refusal(&self, sender: &Address, recipient: Option<&Address>, reply: &Reply) {
        let to =
            recipient.map(|address| format!(" to <{}>", LogText(address.as_bytes()))).unwrap_or_default();
        log::note(format_args!(
            "{} refused from <{}>{to}: {reply}",
            self.client.ip,
            LogText(sender.as_bytes())
        ));
    }
}
