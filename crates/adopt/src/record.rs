//! The file that says what adoption changed, and how far it has come. `--commit` removes it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::plan::Plan;
use crate::sender::Restart;

const FILE: &str = "adoption.json";
const VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// qmail is still running, and nothing of its own has changed.
    Preparing,
    Adopting,
    Adopted,
    Reverting,
    /// The mail is back in qmail's queue, and only tidying is left.
    Reverted,
    Committing,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub phase: Phase,
    pub plan: Plan,
    /// How to start `qmail-send`, from just before it is stopped until it runs again.
    pub restart: Option<Restart>,
}

/// Whether the site is adopted, or on its way, and can still go back to qmail.
pub fn is_revertible() -> bool {
    files::is_present(FILE)
}

impl Record {
    pub fn new(plan: Plan) -> Self {
        Self { version: VERSION, phase: Phase::Preparing, plan, restart: None }
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(bytes) = files::if_present(fs::read(FILE)).context(FILE)? else { return Ok(None) };
        let record: Self = serde_json::from_slice(&bytes).with_context(|| format!("{FILE} is damaged"))?;
        ensure!(record.version == VERSION, "{FILE} is from a later release");
        Ok(Some(record))
    }

    /// For root alone, since it may hold the environment of `qmail-send`.
    pub fn save(&mut self, phase: Phase) -> Result<()> {
        self.phase = phase;
        files::write(Path::new(FILE), &serde_json::to_vec_pretty(self)?, 0o600)
    }

    pub fn remove(self) -> Result<()> {
        files::remove_drafts(Path::new(FILE))?;
        files::remove([FILE.into()])
    }
}
