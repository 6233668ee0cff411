//! What a compiled tcprules file grants.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use nextmail_control::Cdb;
use nextmail_control::tcprules::Rule;

#[derive(Default)]
pub struct Rules {
    /// Each name and value that any rule sets.
    pub variables: BTreeSet<(String, String)>,
    /// The rule with the empty key, for clients that no other rule names.
    pub for_others: Option<Rule>,
}

impl Rules {
    pub fn read(path: &Path) -> Result<Self> {
        let mut rules = Self::default();
        for record in Cdb::new(path).current()?.context("it is missing")?.iter() {
            let (key, value) = record?;
            let rule = Rule::parse(&value, !key.is_empty())?;
            for (name, value) in &rule.variables {
                rules.variables.insert((name.to_string_lossy().into(), value.to_string_lossy().into()));
            }
            if key.is_empty() {
                rules.for_others.get_or_insert(rule);
            }
        }
        Ok(rules)
    }
}
