//! What `directoryd` tells a delivery worker about an address.

use std::io;

use aws_lc_rs::hmac;
use bstr::BString;
use nextmail_mail::Quota;
use nextmail_system::Ids;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mailbox {
    /// A user from `users/cdb`, a system account or `alias`.
    Qmail { target: Target, default_delivery: BString, obeys_maildirsize: bool },
    /// An address at a domain in the directory. The domain's `.qmail` files come before the account.
    Hosted { domain: Target, account: Option<(Target, Quota)> },
}

impl Mailbox {
    /// The home that its mail most likely goes to.
    pub fn home(&self) -> &BString {
        match self {
            Self::Qmail { target, .. } | Self::Hosted { account: Some((target, _)), .. } => &target.home,
            Self::Hosted { domain, .. } => &domain.home,
        }
    }
}

/// The operands of `qmail-local`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub user: BString,
    pub home: BString,
    pub local: BString,
    pub dash: BString,
    pub extension: BString,
    pub host: BString,
}

/// Names one worker of an owner's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WorkerId {
    pub owner: Ids,
    pub shard: u8,
}

/// A [`Mailbox`] as `directoryd` wrote it. `queue-manager` carries it to the worker but cannot
/// change it, and so cannot choose a path to write or a program to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Permit {
    pub worker: WorkerId,
    mailbox: BString,
    tag: BString,
}

/// Known to `directoryd` and to the workers of one owner.
#[derive(Clone, Serialize, Deserialize)]
pub struct PermitKey([u8; 32]);

impl PermitKey {
    pub fn generate() -> io::Result<Self> {
        nextmail_system::process::random().map(Self)
    }

    pub fn for_owner(&self, owner: Ids) -> Self {
        let tag = hmac::sign(&self.hmac(), owner.to_string().as_bytes());
        Self(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn issue(&self, worker: WorkerId, mailbox: &Mailbox) -> Permit {
        let mailbox = postcard::to_stdvec(mailbox).expect("plain data always serialises");
        Permit { worker, tag: hmac::sign(&self.hmac(), &mailbox).as_ref().into(), mailbox: mailbox.into() }
    }

    pub fn open(&self, permit: &Permit) -> Option<Mailbox> {
        hmac::verify(&self.hmac(), &permit.mailbox, &permit.tag).ok()?;
        postcard::from_bytes(&permit.mailbox).ok()
    }

    fn hmac(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

/// From `directoryd` to a worker, with a connection to serve.
#[derive(Serialize, Deserialize)]
pub struct NewConnection(pub PermitKey);

/// From a worker to `directoryd`, with a socket to give a new runner.
#[derive(Serialize, Deserialize)]
pub struct WantRunner;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_opens_only_unchanged_and_for_its_owner() {
        let master = PermitKey::generate().unwrap();
        let owner = Ids { uid: 1000, gid: 1000 };
        let key = master.for_owner(owner);
        let mailbox = Mailbox::Qmail {
            target: Target::default(),
            default_delivery: "./Maildir/".into(),
            obeys_maildirsize: true,
        };
        let mut permit = key.issue(WorkerId { owner, shard: 0 }, &mailbox);
        assert_eq!(key.open(&permit), Some(mailbox));
        assert_eq!(master.for_owner(Ids { uid: 1001, gid: 1000 }).open(&permit), None);
        *permit.mailbox.last_mut().unwrap() = b'x';
        assert_eq!(key.open(&permit), None);
    }
}
