//! Which users a qmail site runs as.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nextmail_control::{Accounts, Settings, layout};
use nextmail_install::{FIRST_ID, choose_accounts, system_account};
use nextmail_system::Ids;

use crate::files;

/// The order of `user ids:` in the output of `qmail-showctl`.
pub const SHOWN_USERS: [&str; 8] =
    ["alias", "qmaild", "qmaill", "root", "qmailp", "qmailq", "qmailr", "qmails"];

/// From `control/ids`; else from the owners of the queue, `qmail-showctl` and passwd, in that order.
pub fn find() -> Result<Accounts> {
    let recorded = Accounts::load()?;
    if recorded.separated {
        return Ok(recorded);
    }
    let owner = |path: &str| {
        let found = Path::new(path).metadata().ok().filter(|found| found.uid() != 0)?;
        Some(Ids { uid: found.uid(), gid: found.gid() })
    };
    let qmailq = owner("queue/mess").context("queue/mess is missing or root's, so this is no qmail queue")?;
    let shown = showctl(qmailq);
    let delimiter = field(&shown, "user-ext delimiter").unwrap_or("-");
    ensure!(delimiter == "-", "this qmail splits addresses at {delimiter:?}, and NextMail only at \"-\"");
    let number = |label, place| field(&shown, label)?.split(", ").nth(place)?.parse().ok();
    let built_in = |name: &str| {
        let uid = number("user ids", SHOWN_USERS.iter().position(|user| *user == name)?)?;
        Some(Ids { uid, gid: number("group ids", 0)? })
    };
    choose_accounts(FIRST_ID, |name| {
        let named = built_in(name).or(system_account(name)?);
        Ok(match name {
            "qmailq" => Some(qmailq),
            "qmails" => owner("queue/info").or(named),
            "qmailr" => owner("queue/lock/tcpto").or(named),
            "alias" => named.or(owner(layout::ALIAS).filter(|alias| alias.gid != qmailq.gid)),
            _ => named,
        })
    })
}

/// Nothing if it fails, or was built for another root.
fn showctl(user: Ids) -> String {
    let mut command = Command::new(layout::in_bin("qmail-showctl"));
    let output = command.uid(user.uid).gid(user.gid).env_clear().stdin(Stdio::null()).output();
    let shown = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let is_ours = field(&shown, "qmail home directory").is_some_and(|home| files::is_same_file(home, "."));
    if is_ours { shown } else { String::new() }
}

fn field<'a>(shown: &'a str, label: &str) -> Option<&'a str> {
    shown.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(": ")?.strip_suffix('.'))
}
