//! One SMTP connection: it does what the session asks.

use std::io;
use std::sync::Arc;

use nextmail_mail::{Address, LogText};
use nextmail_smtp::server::{Action, Config, Credentials, LoginVerdict, Peer, Session, Tls};
use nextmail_system::{clock, log};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use crate::patience::{Awaited, PROMPT};
use crate::policy;
use crate::tls::Certificates;
use crate::visit::{self, COMMAND_BUFFER, CONTENT_BUFFER, Stream, Visit};

struct Connection {
    visit: Visit,
    session: Session,
    has_quit: bool,
}

pub fn begin(visit: &Visit, mut config: Arc<Config>, peer: Peer, may_offer_tls: bool) -> Session {
    if visit.client.is_filtered {
        Arc::make_mut(&mut config).offers_dsn = false;
    }
    let offers_tls = may_offer_tls && visit.server.certificates.as_ref().is_some_and(Certificates::has_any);
    Session::new(config, peer, if offers_tls { Tls::Offered } else { Tls::Unavailable })
}

/// Returns whether the client ended with QUIT.
pub async fn serve(visit: Visit, session: Session, mut stream: impl Stream) -> bool {
    let mut connection = Connection { visit, session, has_quit: false };
    if let Ok(Action::StartTls) = connection.converse(&mut stream).await {
        // Boxed, so that a session without TLS does not carry its state.
        Box::pin(connection.converse_securely(stream)).await;
    }
    connection.has_quit
}

/// As [`serve`], with the handshake before the greeting (RFC 8314 §3.3).
pub async fn serve_securely(visit: Visit, session: Session, stream: impl Stream) -> bool {
    let mut connection = Connection { visit, session, has_quit: false };
    connection.converse_securely(stream).await;
    connection.has_quit
}

impl Connection {
    async fn converse_securely(&mut self, stream: impl Stream) {
        let Some(certificates) = &self.visit.server.certificates else { return };
        let handshake = certificates.acceptor(self.visit.settings.issues_tls_tickets).accept(stream);
        match timeout(self.visit.prompt(), handshake).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(mut stream) => {
                self.session.secured();
                self.visit.client.login = None;
                if self.converse(&mut stream).await.is_ok() {
                    let _ = timeout(PROMPT, stream.shutdown()).await;
                }
            }
            Err(error) => log::note(format_args!("{} TLS failed: {error}", self.visit.client)),
        }
    }

    /// Until `StartTls` or `Close`. Unread input ends with this call, so none crosses into TLS.
    async fn converse(&mut self, stream: &mut impl Stream) -> io::Result<Action> {
        let (mut input, mut used) = (Vec::with_capacity(COMMAND_BUFFER), 0);
        let mut patience = self.visit.patience();
        loop {
            let (more, action) = self.session.step(&input[used..], clock::now());
            used += more;
            match action {
                Action::NeedInput => {
                    input.drain(..used);
                    self.visit.flush(stream, &mut self.session.output).await?;
                    let (awaited, buffer) = match self.session.received_bytes() {
                        Some(received) => (Awaited::Content { received }, CONTENT_BUFFER),
                        None if input.is_empty() => (Awaited::Command, COMMAND_BUFFER),
                        None => (Awaited::RestOfLine { is_new: used > 0 }, COMMAND_BUFFER),
                    };
                    let deadlines = patience.deadlines(awaited, Instant::now());
                    input.reserve(buffer.saturating_sub(input.len()).max(512));
                    used = 0;
                    let may_stop = self.session.is_between_messages();
                    if let Some(farewell) = self.visit.read(stream, &mut input, deadlines, may_stop).await? {
                        self.session.say(&farewell);
                        return self.close(stream).await;
                    }
                }
                Action::CheckRecipient { sender, recipient } => self.check_recipient(sender, recipient).await,
                Action::CheckLogin(credentials) => Box::pin(self.check_login(credentials)).await,
                Action::Content => self.visit.send(&mut self.session.content).await,
                Action::Commit(mut envelope) => {
                    envelope.sender = policy::name_own_address(&self.visit, envelope.sender);
                    let receipt = self.visit.commit(&self.session.content, envelope).await;
                    self.session.committed(receipt);
                    patience.message_committed(Instant::now());
                }
                Action::Cancel(refusal) => {
                    patience.message_cancelled();
                    self.visit.cancel();
                    refusal.iter().for_each(|(sender, reply)| self.visit.log_refusal(sender, None, reply));
                }
                Action::StartTls => {
                    return self.visit.flush(stream, &mut self.session.output).await.map(|()| action);
                }
                Action::Close => return self.close(stream).await,
            }
        }
    }

    async fn check_recipient(&mut self, sender: Address, recipient: Address) {
        let [sender, recipient] =
            [sender, recipient].map(|address| policy::name_own_address(&self.visit, address));
        let helo = self.session.helo().map(|name| &name[..]);
        let verdict = match policy::screen(&self.visit, helo, &sender, &recipient) {
            Ok(()) => policy::check(&self.visit, recipient.clone()).await,
            Err(refusal) => Err(refusal),
        };
        if let Some(reply) = self.session.recipient_checked(verdict) {
            self.visit.log_refusal(&sender, Some(&recipient), &reply);
        }
    }

    async fn check_login(&mut self, credentials: Credentials) {
        let verdict = match &self.visit.server.checker {
            Some(checker) => checker.check(&credentials).await,
            None => LoginVerdict::CannotTell,
        };
        let event = if verdict == LoginVerdict::Right { "logged in" } else { "failed to log in" };
        log::note(format_args!("{} {event} as {}", self.visit.client, LogText(&credentials.login)));
        self.session.login_checked(credentials, verdict);
        self.visit.client.login = self.session.login().cloned();
    }

    async fn close(&mut self, stream: &mut impl Stream) -> io::Result<Action> {
        let last =
            self.session.output.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        self.has_quit = last.starts_with(b"221");
        if !self.has_quit {
            log::note(format_args!("{} dropped: {}", self.visit.client, String::from_utf8_lossy(last)));
        }
        self.visit.flush(stream, &mut self.session.output).await?;
        if !self.has_quit {
            visit::linger(stream).await;
        }
        Ok(Action::Close)
    }
}
