//! What a compiled tcprules file grants.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use bstr::ByteSlice;
use nextmail_control::Cdb;

#[derive(Default)]
pub struct Rules {
    /// Each name and value that any rule sets.
    pub variables: BTreeSet<(String, String)>,
    /// The rule with the empty key, for clients that no other rule names.
    pub for_others: Option<Rule>,
}

pub struct Rule {
    pub denies: bool,
    pub relays: bool,
}

impl Rules {
    pub fn read(path: &Path) -> Result<Self> {
        let mut rules = Self::default();
        for record in Cdb::new(path).current()?.context("it is missing")?.iter() {
            let (key, value) = record?;
            let fields = || value.split_str("\0");
            if key.is_empty() && rules.for_others.is_none() {
                let has = |start: &str| fields().any(|field| field.starts_with_str(start));
                rules.for_others = Some(Rule { denies: has("D"), relays: has("+RELAYCLIENT=") });
            }
            for (name, value) in fields().filter_map(|field| field.strip_prefix(b"+")?.split_once_str("=")) {
                rules.variables.insert((name.to_str_lossy().into(), value.to_str_lossy().into()));
            }
        }
        Ok(rules)
    }
}
