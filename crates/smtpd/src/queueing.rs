//! Streaming one message to `queue-submit`.

use std::io;

use bstr::ByteSlice;
use nextmail_control::layout;
use nextmail_ipc::submit::{self, NotQueued, Receipt, Request};
use nextmail_ipc::{AsyncLink, Pool};
use nextmail_mail::{Envelope, Origin};
use nextmail_oneshot::SitePrograms;
use tokio::time::timeout;

/// Dropping it cancels the message.
pub struct Queueing<'a> {
    links: &'a Pool<AsyncLink>,
    origin: Origin,
    /// Taken with the first piece. After a failure the client is still read to the end.
    link: Option<io::Result<AsyncLink>>,
}

impl<'a> Queueing<'a> {
    pub fn new(links: &'a Pool<AsyncLink>, origin: Origin) -> Self {
        Self { links, origin, link: None }
    }

    pub async fn send(&mut self, content: &[u8]) {
        self.link = Some(self.send_piece(content, None).await);
    }

    pub fn cancel(&mut self) {
        self.link = None;
    }

    pub async fn commit(&mut self, content: &[u8], envelope: Envelope) -> Receipt {
        let mut link = self.send_piece(content, Some(envelope)).await?;
        let receipt = timeout(submit::TIMEOUT, link.receive())
            .await
            .map_err(|late| NotQueued::Unavailable(late.to_string()))??;
        self.links.put((), link);
        receipt
    }

    async fn send_piece(&mut self, content: &[u8], envelope: Option<Envelope>) -> io::Result<AsyncLink> {
        let mut link = match self.link.take().transpose()?.or_else(|| self.links.take_open(&())) {
            Some(link) => link,
            None => {
                AsyncLink::connect(if SitePrograms::filter_the_queue() {
                    layout::SMTP_RUNNER_SOCKET
                } else {
                    layout::SUBMIT_SOCKET
                })
                .await?
            }
        };
        let piece = Request::Piece { origin: self.origin.clone(), content: content.as_bstr(), envelope };
        timeout(submit::TIMEOUT, link.send(&piece)).await??;
        Ok(link)
    }
}
