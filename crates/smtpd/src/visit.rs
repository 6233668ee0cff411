//! What a connection needs in every protocol: its bytes, its deadlines, the queue and its log lines.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nextmail_ipc::submit::Queued;
use nextmail_mail::{Address, Envelope, LogText};
use nextmail_smtp::server::Reply;
use nextmail_system::log;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::client::Client;
use crate::patience::{CROWDED_WAIT, Deadlines, PROMPT, Patience};
use crate::queueing::Queueing;
use crate::{Server, SmtpdSettings};

pub const COMMAND_BUFFER: usize = 2 << 10;
pub const CONTENT_BUFFER: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub struct Visit {
    pub server: &'static Server,
    pub settings: Arc<SmtpdSettings>,
    pub client: Client,
    message: Queueing,
    stopping: watch::Receiver<bool>,
}

impl Visit {
    pub fn new(server: &'static Server, settings: Arc<SmtpdSettings>, client: Client) -> Self {
        Self { server, settings, client, message: Queueing::default(), stopping: server.stopping.subscribe() }
    }

    pub fn patience(&self) -> Patience {
        Patience::new(self.settings.timeout, self.settings.session.is_lenient, Instant::now())
    }

    /// For a TLS handshake, and for the client to read a reply.
    pub fn prompt(&self) -> Duration {
        if self.settings.session.is_lenient { self.settings.timeout } else { PROMPT }
    }

    /// Returns a last reply if the client is not to be waited for any longer.
    pub async fn read(
        &mut self,
        stream: &mut impl Stream,
        input: &mut Vec<u8>,
        mut deadlines: Deadlines,
        may_stop: bool,
    ) -> io::Result<Option<Reply>> {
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
                || !self.client.is_trusted() && self.server.admission.is_crowded(&self.settings)
            {
                return Ok(Some(Reply::new(451, "4.4.2", "Timed out")));
            }
            deadlines.crowded = Instant::now() + CROWDED_WAIT;
        }
    }

    pub async fn flush(&self, stream: &mut impl Stream, output: &mut Vec<u8>) -> io::Result<()> {
        if !output.is_empty() {
            timeout(self.prompt(), async { stream.write_all(output).await.and(stream.flush().await) })
                .await??;
            output.clear();
        }
        Ok(())
    }

    /// Passes `content` on, and clears it.
    pub async fn send(&mut self, content: &mut Vec<u8>) {
        self.server.queue.send(&mut self.message, &self.client, content).await;
        content.clear();
    }

    pub fn cancel(&mut self) {
        self.message = Queueing::default();
    }

    pub async fn commit(&mut self, content: &[u8], envelope: Envelope) -> Result<Queued, Reply> {
        let (sender, count) = (envelope.sender.clone(), envelope.recipients.len());
        let (client, message) = (&self.client, std::mem::take(&mut self.message));
        let receipt = self.server.queue.commit(message, client, content, envelope).await;
        let from = LogText(sender.as_bytes());
        match &receipt {
            Ok(queued) => {
                log::note(format_args!("{client} queued msg {} from <{from}> recipients {count}", queued.id))
            }
            Err(refusal) => log::note(format_args!("{client} refused from <{from}>: {refusal}")),
        }
        receipt.map_err(Reply::from)
    }

    pub fn log_refusal(&self, sender: &Address, recipient: Option<&Address>, reply: &Reply) {
        let to =
            recipient.map(|address| format!(" to <{}>", LogText(address.as_bytes()))).unwrap_or_default();
        log::note(format_args!("{} refused from <{}>{to}: {reply}", self.client, LogText(sender.as_bytes())));
    }
}

/// Closing on unread input resets the connection, which can destroy the last reply on its way.
pub async fn linger(stream: &mut impl Stream) {
    let drain = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_secs(1), drain).await;
}
