//! The installation that a command works on.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nextmail_control::{Accounts, Settings, layout};
use nextmail_directory::Store;
use nextmail_system::Ids;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Site {
    pub root: PathBuf,
    pub accounts: Accounts,
}

impl Site {
    /// Makes the root the working directory.
    pub fn enter(root: &Path) -> Result<Self> {
        let found = std::env::set_current_dir(root).and_then(|()| Path::new(layout::CONTROL).metadata());
        let control = found.with_context(|| {
            format!("no installation at {} (give --root, or make one with `nextmail init`)", root.display())
        })?;
        let mut accounts = Accounts::load()?;
        // Root must not leave files of its own in another user's installation.
        if !accounts.separated {
            accounts = Accounts::shared(Ids { uid: control.uid(), gid: control.gid() });
            ensure!(
                control.uid() != 0,
                "control/ids is missing; restore it, since it says which user runs each program"
            );
        }
        Ok(Self { root: std::env::current_dir()?, accounts })
    }

    pub fn check_reachable(&self) -> Result<()> {
        let is_reachable = as_user(self.accounts.qmailp, || Ok(self.root.exists()))?;
        let root = self.root.display();
        ensure!(
            is_reachable,
            "other users cannot reach {root}: each directory above it needs the x bit for all"
        );
        Ok(())
    }

    /// Makes a change to the directory show at once.
    pub fn announce_change(&self) -> Result<()> {
        let announce = || std::fs::write(layout::CHANGE_NOTICE, "\n").context(layout::CHANGE_NOTICE);
        if self.accounts.separated { announce() } else { as_user(self.accounts.qmailp, announce) }
    }

    pub fn with_directory<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce(&Store) -> Result<T>,
    ) -> Result<T> {
        as_user(self.accounts.qmailp, || work(&Store::open()?))
    }
}

/// Does `work` in a child process that is `user`.
pub fn as_user<T: Serialize + DeserializeOwned>(user: Ids, work: impl FnOnce() -> Result<T>) -> Result<T> {
    may_become(user)?;
    user.run(|| work().map_err(|error| format!("{error:#}")))?.map_err(|error| anyhow!(error))
}

pub fn may_become(user: Ids) -> Result<()> {
    let caller = Ids::current();
    ensure!(caller.is_root() || caller.uid == user.uid, "this needs root, or UID {}", user.uid);
    Ok(())
}
