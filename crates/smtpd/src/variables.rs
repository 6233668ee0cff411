//! What a run script or a tcprules line says about one connection.

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use nextmail_control::tcprules::Rule;
use nextmail_mail::printable_ascii;
use nextmail_smtp::server::{Config, Reply};

/// Every variable that `qmail-smtpd` acts on.
pub const HONOURED_VARIABLES: &[&str] = &[
    "ALLOW_BARELF",
    "BRTLIMIT",
    "DATABYTES",
    "DISABLETLS",
    "ERROR_FD",
    "FORCEAUTHMAILFROM",
    "FORCETLS",
    "PROTO",
    "QMAILQUEUE",
    "RBLSMTPD",
    "RELAYCLIENT",
    "SMTPAUTH",
    "SMTPS",
    "TCPLOCALHOST",
    "TCPLOCALIP",
    "TCPREMOTEHOST",
    "TCPREMOTEINFO",
    "TCPREMOTEIP",
    "TCPREMOTEPORT",
];

/// Leaves room for the codes in a reply of 512 bytes.
const LONGEST_REASON: usize = 400;

pub enum Variables<'a> {
    Environment,
    Rule(&'a Rule),
}

impl Variables<'_> {
    pub fn get(&self, name: &str) -> Option<BString> {
        debug_assert!(HONOURED_VARIABLES.contains(&name));
        let value = match self {
            Self::Environment => std::env::var_os(name),
            Self::Rule(rule) => rule.variable(name).cloned(),
        };
        value.map(|value| value.into_vec().into())
    }

    /// `None` if it is not set. Every value but 0 turns it on.
    pub fn switch(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| value != "0")
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.switch(name) == Some(true)
    }

    /// As in qmail, the leading digits count, and 0 or none means no limit.
    fn limit(&self, name: &str) -> Option<Option<u64>> {
        let value = self.get(name)?;
        let digits = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
        Some(value[..digits].to_str_lossy().parse().ok().filter(|&limit| limit > 0))
    }

    pub fn adjust(&self, usual: &Arc<Config>) -> Arc<Config> {
        let mut config = usual.clone();
        if let Some(limit) = self.limit("DATABYTES") {
            Arc::make_mut(&mut config).size_limit = limit;
        }
        if let Some(limit) = self.limit("BRTLIMIT") {
            Arc::make_mut(&mut config).most_bad_recipients = limit.map_or(usize::MAX, |limit| limit as usize);
        }
        if let Some(is_on) = self.switch("ALLOW_BARELF") {
            Arc::make_mut(&mut config).allows_bare_lf = is_on;
        }
        config
    }

    /// `RBLSMTPD`, as `rblsmtpd` reads it.
    pub fn refusal(&self) -> Option<Reply> {
        let printable = |text: &[u8]| printable_ascii(&text[..text.len().min(LONGEST_REASON)], '?');
        match &self.get("RBLSMTPD")?[..] {
            [] => None,
            [b'-', text @ ..] => Some(Reply::new(553, "5.7.1", printable(text))),
            text => Some(Reply::new(451, "4.7.1", printable(text))),
        }
    }
}
