//! `badmailfrom`, `badrcptto` and `badhelo`: qmail's plain lines, and the patches' regular expressions.

use std::collections::HashSet;

use bstr::{BStr, BString, ByteSlice};
use nextmail_control::{BadEntry, Control};
use nextmail_mail::{Address, domain};
use nextmail_smtp::server::Reply;
use regex_lite::{Regex, RegexBuilder};

/// A line with none of these is plain, unless it starts with `!`.
const SIGNS_OF_A_PATTERN: &str = r"^$*?[(|\";

pub struct BadLists {
    for_all: Lists,
    /// From the files whose names end in `norelay`.
    for_strangers: Lists,
}

struct Lists {
    helos: List,
    senders: List,
    recipients: List,
}

#[derive(Default)]
struct List {
    keys: HashSet<BString>,
    /// Each with whether it is inverted.
    patterns: Vec<(Regex, bool)>,
}

impl BadLists {
    pub fn read(control: &mut Control) -> Self {
        let has_patterns = control.number("badpatterns", 1) != 0;
        let mut read = |ending| Lists {
            helos: List::read(control, &["badhelo"], ending, has_patterns),
            senders: List::read(control, &["badmailfrom"], ending, has_patterns),
            recipients: List::read(control, &["badrcptto", "badmailto"], ending, has_patterns),
        };
        Self { for_all: read(""), for_strangers: read("norelay") }
    }

    pub fn check(
        &self,
        is_trusted: bool,
        helo: Option<&[u8]>,
        sender: &Address,
        recipient: &Address,
    ) -> Result<(), Reply> {
        for lists in std::iter::once(&self.for_all).chain((!is_trusted).then_some(&self.for_strangers)) {
            let text = match () {
                () if helo.is_some_and(|name| lists.helos.holds(name)) => "That HELO name is refused here",
                () if lists.senders.holds(sender.as_bytes()) => "Mail from that sender is refused here",
                () if lists.recipients.holds(recipient.as_bytes()) => "Mail to that address is refused here",
                () => continue,
            };
            return Err(Reply::new(553, "5.7.1", text));
        }
        Ok(())
    }
}

impl List {
    fn read(control: &mut Control, names: &[&str], ending: &str, has_patterns: bool) -> Self {
        let mut list = Self::default();
        for name in names {
            let parse = |entry: &BStr| {
                Ok((Address::new(entry.to_vec()).key(), if has_patterns { pattern(entry)? } else { None }))
            };
            for (key, pattern) in control.list(&format!("{name}{ending}"), parse).unwrap_or_default() {
                // Even what looks like a pattern may be an address that qmail refused.
                list.keys.insert(key);
                list.patterns.extend(pattern);
            }
        }
        list
    }

    fn holds(&self, text: &[u8]) -> bool {
        if self.keys.is_empty() {
            return false;
        }
        let (address, text) = (Address::new(text), text.to_str_lossy());
        let at_domain = address.domain().map(|_| [b"@", &address.domain_key()[..]].concat().into());
        [Some(address.key()), at_domain].iter().flatten().any(|key| self.keys.contains(key))
            || self.patterns.iter().any(|(pattern, is_inverted)| pattern.is_match(&text) != *is_inverted)
    }
}

fn pattern(entry: &BStr) -> Result<Option<(Regex, bool)>, BadEntry> {
    let (text, is_inverted) = entry.strip_prefix(b"!").map_or((entry.as_bytes(), false), |rest| (rest, true));
    // The brackets of `@[192.0.2.1]` are not a set of bytes.
    let (local, host) = text.rsplit_once_str("@").unwrap_or((b"", text));
    let doubtful = if domain::literal(host).is_some() { local } else { text };
    if !is_inverted && doubtful.find_byteset(SIGNS_OF_A_PATTERN).is_none() {
        return Ok(None);
    }
    match RegexBuilder::new(&from_posix(&text.to_str_lossy())).case_insensitive(true).build() {
        Ok(pattern) => Ok(Some((pattern, is_inverted))),
        Err(error) => Err(BadEntry::Ignored(format!("{entry:?} is not a regular expression: {error}"))),
    }
}

/// Inside POSIX's brackets, a backslash and a few more have no special meaning.
fn from_posix(pattern: &str) -> String {
    let (mut out, mut rest, mut is_in_set) = (String::new(), pattern, false);
    while let Some(first) = rest.chars().next() {
        let starting =
            |starts: &[&str]| starts.iter().find(|start| rest.starts_with(**start)).map(|start| start.len());
        let length = match (is_in_set, first) {
            (false, '\\') => rest.chars().take(2).map(char::len_utf8).sum(),
            (false, '[') => starting(&["[^]", "[^", "[]"]).unwrap_or(1),
            (true, '[') if rest.starts_with("[:") => rest.find(":]").map_or(1, |end| end + 2),
            (true, '\\' | '[' | '&' | '~') => {
                out.push('\\');
                1
            }
            _ => first.len_utf8(),
        };
        is_in_set = if is_in_set { first != ']' } else { first == '[' };
        out.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    out
}
