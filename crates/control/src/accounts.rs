//! `control/ids`: the user and group of each program.

use bstr::BStr;
use nextmail_system::Ids;

use crate::{Control, Settings, text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accounts {
    /// Runs `smtpd`.
    pub qmaild: Ids,
    /// Runs `directoryd`.
    pub qmailp: Ids,
    /// Runs `queue-submit`.
    pub qmailq: Ids,
    /// Runs `remote-send`.
    pub qmailr: Ids,
    /// Runs `queue-manager`.
    pub qmails: Ids,
    /// Runs the logger of `qmail-start`.
    pub qmaill: Ids,
    /// Takes local mail that no user claims.
    pub alias: Ids,
    /// Owns the mailboxes of domains that have no owner of their own.
    pub vpopmail: Ids,
    /// False for an installation made without root, where all of these are one user.
    pub separated: bool,
}

impl Accounts {
    pub const FILE: &str = "ids";
    pub const NAMES: [&str; 8] =
        ["qmaild", "qmailp", "qmailq", "qmailr", "qmails", "alias", "vpopmail", "qmaill"];

    /// `ids` is in the order of [`Self::NAMES`].
    pub fn separated(ids: [Ids; 8]) -> Self {
        let [qmaild, qmailp, qmailq, qmailr, qmails, alias, vpopmail, qmaill] = ids;
        Self { qmaild, qmailp, qmailq, qmailr, qmails, alias, vpopmail, qmaill, separated: true }
    }

    pub fn shared(ids: Ids) -> Self {
        Self { separated: false, ..Self::separated([ids; 8]) }
    }

    fn all(&self) -> [Ids; 8] {
        [
            self.qmaild,
            self.qmailp,
            self.qmailq,
            self.qmailr,
            self.qmails,
            self.alias,
            self.vpopmail,
            self.qmaill,
        ]
    }

    pub fn is_service(&self, uid: u32) -> bool {
        [self.qmaild, self.qmailp, self.qmailq, self.qmailr, self.qmails].iter().any(|ids| ids.uid == uid)
    }

    /// Nothing where all are one user.
    pub fn name_of(&self, uid: u32) -> Option<&'static str> {
        let place = self.all().iter().position(|ids| ids.uid == uid);
        place.filter(|_| self.separated).map(|place| Self::NAMES[place])
    }

    pub fn may_own_mail(&self, owner: Ids) -> bool {
        self.bar_to_owning_mail(owner).is_none()
    }

    /// Why mail may not be delivered as `owner`.
    pub fn bar_to_owning_mail(&self, owner: Ids) -> Option<&'static str> {
        match () {
            () if owner.is_root() => Some("it is root"),
            () if !self.separated => (owner.uid != self.vpopmail.uid)
                .then_some("an installation made without root serves only its own user"),
            () if self.is_service(owner.uid) => Some("one of the mail services runs with that UID"),
            () => (owner.gid == self.qmailq.gid).then_some("its group is the queue's, and can read all mail"),
        }
    }

    /// Whether `uid` is one that run scripts start `qmail-smtpd` as, and so may ask about recipients.
    pub fn may_receive_mail(&self, uid: u32) -> bool {
        [self.qmaild.uid, self.vpopmail.uid, 0].contains(&uid)
    }

    /// The content of the control file.
    pub fn to_file(&self) -> String {
        let lines = Self::NAMES.iter().zip(self.all()).map(|(name, ids)| format!("{name}:{ids}\n"));
        std::iter::once("# name:uid:gid of each program, and of the default owners of mail.\n".into())
            .chain(lines)
            .collect()
    }

    /// What would let one program reach another's files.
    pub fn flaw(&self) -> Option<String> {
        let all = self.all();
        for (index, (name, ids)) in Self::NAMES.iter().zip(all).enumerate() {
            if ids.uid == 0 || ids.gid == 0 {
                return Some(format!("{name} must not have UID or GID 0"));
            }
            if all[..index].iter().any(|other| other.uid == ids.uid) {
                return Some(format!("{name} must have a UID of its own"));
            }
            if (ids.gid == self.qmailq.gid) != ["qmailq", "qmails"].contains(name) {
                return Some("qmailq and qmails must share a group, and no other account may have it".into());
            }
        }
        None
    }
}

impl Settings for Accounts {
    fn read(control: &mut Control) -> Self {
        let parse = |entry: &BStr| {
            let parsed = match text(entry)?.split(':').map(str::trim).collect::<Vec<_>>()[..] {
                [name, uid, gid] => {
                    uid.parse().ok().zip(gid.parse().ok()).map(|ids| (name.to_lowercase(), ids))
                }
                _ => None,
            };
            Ok(parsed.ok_or_else(|| format!("{entry:?} is not name:uid:gid"))?)
        };
        let Some(listed) = control.list(Self::FILE, parse) else { return Self::shared(Ids::current()) };
        let find =
            |name| listed.iter().find(|(found, _)| found == name).map(|&(_, (uid, gid))| Ids { uid, gid });
        let accounts = Self::separated(Self::NAMES.map(|name| find(name).unwrap_or(Ids { uid: 0, gid: 0 })));
        let missing = Self::NAMES.into_iter().find(|name| find(name).is_none());
        if let Some(cause) = missing.map(|name| format!("has no line for {name}")).or_else(|| accounts.flaw())
        {
            control.complain(Self::FILE, cause);
        }
        accounts
    }
}
