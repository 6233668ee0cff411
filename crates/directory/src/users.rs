//! From a local part to the user who takes its mail: `users/cdb`, then system accounts, then `alias`.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};
use nextmail_control::{Cdb, layout};
use nextmail_ipc::mailbox::Target;
use nextmail_system::Ids;
use nix::errno::Errno;
use nix::unistd::User;

/// qmail looks up no longer name.
const LONGEST_LOGIN: usize = 31;

const DAMAGED: &str = "users/cdb is damaged; rebuild it from users/assign";

pub struct Users {
    assignments: Cdb,
    alias: Assignment,
}

#[derive(Clone)]
pub struct Assignment {
    pub owner: Ids,
    /// Without its address.
    pub target: Target,
}

impl Assignment {
    fn new(owner: Ids, [user, home, dash, extension]: [&[u8]; 4]) -> Self {
        let [user, home, dash, extension] = [user, home, dash, extension].map(BString::from);
        Self { owner, target: Target { user, home, dash, extension, ..Target::default() } }
    }
}

impl Users {
    pub fn new(root: &Path, alias: Ids) -> Self {
        let home = root.join(layout::ALIAS);
        let alias = Assignment::new(alias, [b"alias", home.as_os_str().as_encoded_bytes(), b"-", b""]);
        Self { assignments: Cdb::new(Path::new(layout::USERS).join("cdb")), alias }
    }

    /// From `users/cdb`: an exact key, else the longest prefix.
    pub fn assigned(&self, local: &[u8]) -> Result<Option<Assignment>> {
        let Some(table) = self.assignments.current()? else { return Ok(None) };
        let get = |key: &[u8]| table.get(key).transpose().context(DAMAGED);
        let prefix_ends = get(b"")?.context(DAMAGED)?;
        let key = [b"!", &local.to_ascii_lowercase()[..], b"\0"].concat();
        for length in (1..=key.len()).rev() {
            let is_worth_trying =
                length == key.len() || length == 1 || prefix_ends.contains(&key[length - 1]);
            let Some(value) = is_worth_trying.then(|| get(&key[..length])).transpose()?.flatten() else {
                continue;
            };
            let [user, uid, gid, home, dash, extension] = value.split_str("\0").collect::<Vec<_>>()[..]
            else {
                bail!(DAMAGED)
            };
            let number = |digits: &[u8]| digits.to_str().ok()?.parse().ok();
            let (uid, gid) = number(uid).zip(number(gid)).context(DAMAGED)?;
            let extension = [extension, local.get(length - 1..).unwrap_or_default()].concat();
            return Ok(Some(Assignment::new(Ids { uid, gid }, [user, home, dash, &extension])));
        }
        Ok(None)
    }

    /// Looks up every name in `users/cdb`, and shows each to `visit` with its owner.
    pub fn verify(&self, mut visit: impl FnMut(&[u8], Ids)) -> Result<()> {
        let Some(table) = self.assignments.current()? else { return Ok(()) };
        for record in table.iter() {
            if let [b'!', name @ ..] = &record.context(DAMAGED)?.0[..] {
                let name = name.strip_suffix(b"\0").unwrap_or(name);
                visit(name, self.assigned(name)?.context(DAMAGED)?.owner);
            }
        }
        self.assigned(b"").map(drop)
    }

    /// As `qmail-getpw`: the longest login, up to a dash, that is not root and owns its home.
    pub fn system_user(&self, local: &[u8]) -> Result<Assignment> {
        for login in logins(local) {
            let (user, length) = login?;
            match user.dir.metadata() {
                Ok(home) if home.uid() == user.uid.as_raw() => {
                    let (dash, extension) = local[length..].split_at_checked(1).unwrap_or_default();
                    let fields =
                        [user.name.as_bytes(), user.dir.as_os_str().as_encoded_bytes(), dash, extension];
                    return Ok(Assignment::new(
                        Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw() },
                        fields,
                    ));
                }
                Err(error) if !is_out_of_reach(&error) => {
                    return Err(error).with_context(|| format!("cannot look at {}", user.dir.display()));
                }
                _ => {}
            }
        }
        let mut alias = self.alias.clone();
        alias.target.extension = local.into();
        Ok(alias)
    }
}

/// As in qmail, such an account is passed over, so that `alias` can take its mail.
fn is_out_of_reach(error: &io::Error) -> bool {
    let errno = Errno::from_raw(error.raw_os_error().unwrap_or(0));
    matches!(errno, Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP)
}

/// The accounts whose names `local` starts with, longest first, each with the length of its name.
fn logins(local: &[u8]) -> impl Iterator<Item = Result<(User, usize)>> {
    let lengths = std::iter::once(local.len()).chain(local.rfind_iter("-"));
    lengths.filter(|length| (1..=LONGEST_LOGIN).contains(length)).filter_map(|length| {
        match User::from_name(local[..length].to_ascii_lowercase().to_str().ok()?) {
            Ok(user) => user.filter(|user| !user.uid.is_root()).map(|user| Ok((user, length))),
            // getpwnam(3): these also mean that there is no such name.
            Err(Errno::ENOENT | Errno::ESRCH) => None,
            Err(error) => Some(Err(error).context("cannot look up system accounts")),
        }
    })
}
