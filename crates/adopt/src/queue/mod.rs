//! Moving mail between qmail's queue and ours, which share `queue/`. Each step runs as the owner of
//! the files that it changes.

pub mod export;
pub mod import;

mod layout;
mod records;

use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::Result;
use nextmail_control::{Accounts, Control};
use nextmail_directory::Routing;
use nextmail_install::as_user;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use layout::OldQueue;

/// Messages that share a change of user, and the syncs of their directories.
const BATCH: usize = 100;

/// qmail has no hold. A retry time this far off stands for one, and half as far is read as one.
const HOLD_SECONDS: u64 = 10 * 365 * 86_400;

#[derive(Default, Serialize, Deserialize)]
pub struct Moved {
    pub count: usize,
    pub held: usize,
    /// Left for the next pass.
    pub put_off: usize,
    /// What is wrong with each message that stays.
    pub damaged: Vec<String>,
}

/// Envelopes on their way from one owner to the other. Root carries them, and does not parse them.
#[derive(Serialize, Deserialize)]
struct Sealed<T>(Vec<u8>, PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Sealed<T> {
    fn new(value: &T) -> Result<Self> {
        Ok(Self(postcard::to_stdvec(value)?, PhantomData))
    }

    fn open(&self) -> Result<T> {
        Ok(postcard::from_bytes(&self.0)?)
    }
}

/// A file for each message that qmail's queue has accepted and still holds.
pub fn left_behind(accounts: &Accounts) -> Result<Vec<PathBuf>> {
    as_user(accounts.qmails, || Ok(layout::accepted()?.into_values().collect()))
}

/// Loaded by root, since the queue's owners need not be able to read these files.
pub fn routing() -> Result<Routing> {
    Ok(Control::default().load()?)
}
