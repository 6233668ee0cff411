//! Envelope addresses, held as qmail holds them: unquoted bytes, in their original case.

use std::fmt;

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::domain;

/// Empty for the null sender. It may hold any byte, so quote or escape it on the way out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address(BString);

const VERP_MARK: &[u8] = b"-@[]";
const DOUBLE_BOUNCE: &[u8] = b"#@[]";

impl Address {
    /// The longest address that the queue takes, as in qmail.
    pub const MAX_LENGTH: usize = 1002;

    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(BString::new(bytes.into()))
    }

    pub fn join(local: &[u8], domain: &[u8]) -> Self {
        Self::new([local, b"@", domain].concat())
    }

    /// The sender of a bounce about a bounce. Nothing is ever returned to it.
    pub fn double_bounce() -> Self {
        Self::new(DOUBLE_BOUNCE)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_null(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_double_bounce(&self) -> bool {
        self.0 == DOUBLE_BOUNCE
    }

    /// What stands before the last `@`, or everything if there is none.
    pub fn local(&self) -> &[u8] {
        self.0.rsplit_once_str("@").map_or(&self.0, |(local, _)| local)
    }

    pub fn domain(&self) -> Option<&[u8]> {
        self.0.rsplit_once_str("@").map(|(_, domain)| domain)
    }

    /// The domain in the form that lists and tables use; empty if there is none.
    pub fn domain_key(&self) -> BString {
        let domain = self.domain().unwrap_or_default();
        domain::key(domain.strip_suffix(b".").unwrap_or(domain))
    }

    /// The whole address in the form that lists and tables use.
    pub fn key(&self) -> BString {
        let mut key = fold_name(self.local());
        if self.domain().is_some() {
            key.push(b'@');
            key.extend_from_slice(&self.domain_key());
        }
        key
    }

    /// The form for SMTP and headers (RFC 5321 §4.1.2). Control bytes, which neither can carry, become `?`.
    pub fn quoted(&self) -> BString {
        let printable = |&byte: &u8| if byte.is_ascii_control() { b'?' } else { byte };
        let is_atom = |atom: &[u8]| {
            let is_atext =
                |byte: &u8| !byte.is_ascii() || byte.is_ascii_graphic() && !br#"()<>[]:;@\,""#.contains(byte);
            !atom.is_empty() && atom.iter().all(is_atext)
        };
        let local = self.local();
        let mut quoted = BString::default();
        if self.is_null() || local.split(|&byte| byte == b'.').all(is_atom) {
            quoted.extend_from_slice(local);
        } else {
            quoted.push(b'"');
            for byte in local {
                if b"\"\\".contains(byte) {
                    quoted.push(b'\\');
                }
                quoted.push(printable(byte));
            }
            quoted.push(b'"');
        }
        // A domain cannot be quoted, and must not close the angle brackets around it.
        let in_domain = |byte: &u8| if b"<> \"".contains(byte) { b'?' } else { printable(byte) };
        quoted.extend(self.0[local.len()..].iter().map(in_domain));
        quoted
    }

    /// With an international domain as punycode.
    pub fn with_ascii_domain(&self) -> Self {
        match self.domain() {
            Some(name) if !name.is_ascii() => Self::join(self.local(), &domain::key(name)),
            _ => self.clone(),
        }
    }

    /// Whether this sender asks for a return path of its own for each recipient.
    pub fn is_verp(&self) -> bool {
        self.0.strip_suffix(VERP_MARK).is_some_and(|base| base.contains(&b'@'))
    }

    /// The sender that `recipient` sees: `pre@host-@[]` becomes `prebox=domain@host`.
    pub fn sender_for(&self, recipient: &Self) -> Self {
        let base = self.without_verp();
        match (self.is_verp(), base.domain(), recipient.domain()) {
            (true, Some(host), Some(domain)) => {
                Self::join(&[base.local(), recipient.local(), b"=", domain].concat(), host)
            }
            _ => self.clone(),
        }
    }

    /// Where this sender's bounces go.
    pub fn without_verp(&self) -> Self {
        Self::new(self.0.strip_suffix(VERP_MARK).unwrap_or(&self.0))
    }
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.quoted().fmt(f)
    }
}

/// Makes names that a person would call the same compare equal: lower case, composed (RFC 6532 §3.1).
pub fn fold_name(name: &[u8]) -> BString {
    match name.to_str() {
        Ok(text) if !text.is_ascii() => text.to_lowercase().nfc().collect::<String>().into(),
        _ => name.to_ascii_lowercase().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_keeps_an_address_inside_its_brackets_and_line() {
        for (address, quoted) in [
            ("", ""),
            ("a.b+c@example.org", "a.b+c@example.org"),
            ("иван@пример.рф", "иван@пример.рф"),
            ("odd name@example.org", "\"odd name\"@example.org"),
            ("a@b@example.org", "\"a@b\"@example.org"),
            ("a..b@example.org", "\"a..b\"@example.org"),
            ("a\"\\\r\n@example.org", r#""a\"\\??"@example.org"#),
            ("a@x> NOTIFY=NEVER\n", "a@x??NOTIFY=NEVER?"),
            ("#@[]", "#@[]"),
        ] {
            assert_eq!(Address::from(address).quoted(), quoted);
        }
    }

    #[test]
    fn verp_names_the_recipient_and_bounces_go_to_the_base() {
        let sender = Address::from("list-return-@lists.example-@[]");
        let expanded = sender.sender_for(&"bob@example.org".into());
        assert_eq!(expanded, "list-return-bob=example.org@lists.example".into());
        assert_eq!(sender.without_verp(), "list-return-@lists.example".into());
        assert_eq!(expanded.sender_for(&"eve@example.org".into()), expanded);
    }

    #[test]
    fn keys_ignore_case_composition_and_the_form_of_the_domain() {
        assert_eq!(Address::from("АНДРЕИ\u{306}@Пример.РФ").key(), "андрей@xn--e1afmkfd.xn--p1ai");
    }
}
