//! Choosing messages by id, sender or recipient.

use std::io;

use anyhow::{Context, Result, ensure};
use nextmail_mail::{Address, MessageId, domain};
use nextmail_queue::{Entry, Progress, Queue};

/// A message must match every kind of choice that is given.
#[derive(clap::Args)]
pub struct Selection {
    /// Message ids
    #[arg(value_name = "ID")]
    ids: Vec<MessageId>,
    /// From this address or domain; <> is the null sender
    #[arg(long, visible_alias = "from", value_name = "ADDRESS")]
    sender: Option<String>,
    /// Still waiting for this domain, or for this address
    #[arg(long, visible_alias = "to", value_name = "DOMAIN")]
    domain: Option<String>,
    /// Every message
    #[arg(long, conflicts_with_all = ["ids", "sender", "domain"])]
    all: bool,
}

pub struct Selected {
    pub id: MessageId,
    /// An error for a file that is damaged or cannot be read.
    pub loaded: io::Result<(Entry, Progress)>,
}

impl Selection {
    /// For commands that must not take every message by default.
    pub fn required(self) -> Result<Self> {
        let is_given = self.all || !self.ids.is_empty() || self.sender.is_some() || self.domain.is_some();
        ensure!(is_given, "say which messages: ids, --sender, --domain or --all");
        // What an unset shell variable gives, as in "$name@$domain".
        let is_blank = |sender: &str| matches!(sender.trim(), "" | "@");
        ensure!(
            !self.sender.as_deref().is_some_and(is_blank),
            "--sender is empty; write '<>' for the null sender"
        );
        Ok(self)
    }

    /// Oldest first.
    pub fn for_each(&self, queue: &Queue, mut visit: impl FnMut(Selected) -> Result<()>) -> Result<()> {
        if let Some(id) =
            self.ids.iter().find(|&&id| !queue.message_path(id).exists() || queue.is_deleted(id))
        {
            anyhow::bail!("there is no message {id} in the queue");
        }
        let mut ids = if self.ids.is_empty() {
            queue.ids().context("cannot list the queue")?
        } else {
            self.ids.clone()
        };
        ids.sort_unstable();
        ids.dedup();
        for id in ids {
            let Some(loaded) = queue.load(id).transpose() else { continue };
            let is_chosen = match &loaded {
                Ok((entry, progress)) => {
                    !progress.deleted
                        && self.sender.as_ref().is_none_or(|wanted| matches(wanted, &entry.envelope.sender))
                        && self
                            .domain
                            .as_ref()
                            .is_none_or(|wanted| waiting(entry, progress).any(|to| matches(wanted, to)))
                }
                Err(_) => self.sender.is_none() && self.domain.is_none() && !queue.is_deleted(id),
            };
            if is_chosen {
                visit(Selected { id, loaded })?;
            }
        }
        Ok(())
    }

    pub fn leaves_out_a_recipient(&self, message: &Selected) -> bool {
        let (Some(wanted), Ok((entry, progress))) = (&self.domain, &message.loaded) else { return false };
        waiting(entry, progress).any(|to| !matches(wanted, to))
    }
}

fn waiting<'a>(entry: &'a Entry, progress: &'a Progress) -> impl Iterator<Item = &'a Address> {
    let recipients = entry.envelope.recipients.iter().zip(progress.recipients());
    recipients.filter(|(_, status)| status.is_pending()).map(|(recipient, _)| &recipient.address)
}

fn matches(wanted: &str, address: &Address) -> bool {
    let wanted = wanted.trim().trim_start_matches('<').trim_end_matches('>');
    match wanted.strip_prefix('@').unwrap_or(wanted) {
        "" => address.is_null(),
        whole if whole.contains('@') => {
            [address, &address.without_verp()].iter().any(|form| form.key() == Address::from(whole).key())
        }
        name => address.without_verp().domain_key() == domain::key(name.as_bytes()),
    }
}
