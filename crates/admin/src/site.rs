//! The installation that a command works on.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nextmail_control::{Accounts, Settings, layout};
use nextmail_directory::Store;
use nextmail_install::as_user;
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
                control.uid() != 0 || !Path::new(layout::QUEUE).join("mess").exists(),
                "this site runs qmail; `nextmail adopt --dry-run` says what taking it over would do"
            );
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

    /// qmail could not serve the directory's domains, so it stays empty while qmail may come back.
    pub fn check_committed(&self) -> Result<()> {
        ensure!(
            !nextmail_adopt::is_revertible(),
            "this site can still go back to qmail, which could not serve that; run `nextmail adopt --commit` first"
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
