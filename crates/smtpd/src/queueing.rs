//! Streaming one message to the queue.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use bstr::ByteSlice;
use nextmail_control::layout;
use nextmail_control::tcprules::Rule;
use nextmail_ipc::submit::{self, NotQueued, Receipt, Request};
use nextmail_ipc::{AsyncLink, Pool};
use nextmail_mail::{Envelope, Origin};
use nextmail_oneshot::Enqueue;
use tokio::time::timeout;

use crate::client::{Client, Service};

const RULE_DEADLINE: Duration = Duration::from_secs(15);

pub enum Queue {
    /// The daemon's way: idle links, by the path of their socket.
    Linked(Pool<AsyncLink, &'static str>),
    /// A one-shot server's way. It blocks, since there is no other client to keep waiting.
    Direct { root: PathBuf, is_qmaild: bool },
}

/// Begun with the first piece. Dropping it cancels the message.
#[derive(Default)]
pub struct Queueing {
    /// After a failure the client is still read to the end.
    link: Option<io::Result<AsyncLink>>,
    direct: Option<Box<Enqueue>>,
}

impl Queue {
    pub async fn send(&self, message: &mut Queueing, client: &Client, content: &[u8]) {
        match self {
            Self::Linked(links) => {
                message.link = Some(send_piece(links, message.link.take(), client, content, None).await)
            }
            Self::Direct { root, is_qmaild } => {
                let origin = if *is_qmaild { origin(client) } else { Origin::Local };
                let open = || Box::new(Enqueue::open(root, origin, &client.variables()));
                // Any trouble is reported by the commit.
                let _ = message.direct.get_or_insert_with(open).write_all(content);
            }
        }
    }

    /// `content` is the last piece.
    pub async fn commit(
        &self,
        mut message: Queueing,
        client: &Client,
        content: &[u8],
        envelope: Envelope,
    ) -> Receipt {
        let Self::Linked(links) = self else {
            self.send(&mut message, client, content).await;
            return message.direct.expect("sending opens it").commit(&envelope);
        };
        let mut link = send_piece(links, message.link, client, content, Some(envelope)).await?;
        let receipt = timeout(submit::TIMEOUT, link.receive())
            .await
            .map_err(|late| NotQueued::Unavailable(late.to_string()))??;
        links.put(socket(client), link);
        receipt
    }
}

fn origin(client: &Client) -> Origin {
    client.ip.map_or(Origin::Local, |ip| Origin::Network { client: ip, trusted: client.is_trusted() })
}

fn socket(client: &Client) -> &'static str {
    if client.is_filtered { layout::SMTP_RUNNER_SOCKET } else { layout::SUBMIT_SOCKET }
}

/// Of `queue-runner`.
pub async fn ask_rule(
    link: &mut AsyncLink,
    service: Service,
    ip: IpAddr,
) -> io::Result<Result<Rule, String>> {
    timeout(RULE_DEADLINE, link.ask(&Request::Rule { service: service.name(), client: ip })).await?
}

async fn send_piece(
    links: &Pool<AsyncLink, &'static str>,
    begun: Option<io::Result<AsyncLink>>,
    client: &Client,
    content: &[u8],
    envelope: Option<Envelope>,
) -> io::Result<AsyncLink> {
    let is_first = begun.is_none();
    let mut link = match begun.transpose()?.or_else(|| links.take_open(&socket(client))) {
        Some(link) => link,
        None => AsyncLink::connect(socket(client)).await?,
    };
    if let Some(ip) = client.ip.filter(|_| is_first && client.is_filtered) {
        ask_rule(&mut link, client.service, ip).await?.map_err(io::Error::other)?;
    }
    let piece = Request::Piece { origin: origin(client), content: content.as_bstr(), envelope };
    timeout(submit::TIMEOUT, link.send(&piece)).await??;
    Ok(link)
}
