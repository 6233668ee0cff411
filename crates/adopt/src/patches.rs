//! Which patches the site's qmail has, going by the words in its programs.

use anyhow::{Result, ensure};
use nextmail_control::layout;

use crate::files;
use crate::programs::holds;

/// Control files that NextMail obeys and stock qmail does not, by the program that a patch gives them to.
#[rustfmt::skip]
const PATCHED_FILES: [(&str, &[&str]); 3] = [
    ("qmail-smtpd", &[
        "badhelo", "badhelonorelay", "badmailfromnorelay", "badmailto", "badmailtonorelay", "badrcptto",
        "badrcpttonorelay", "brtlimit", "maxrcpt",
    ]),
    ("qmail-remote", &["authsenders", "moreipme", "notipme", "notlshosts", "outgoingip", "tlshosts"]),
    ("qmail-send", &["bouncemaxbytes"]),
];

/// The last is for a static program, which names no library function.
const SIGNS_OF_PATTERNS: [&str; 3] = ["regcomp", "pcre", "badmailfromnorelay"];

/// A renamed original behind a wrapper counts.
fn knows(program: &str, words: &str) -> bool {
    files::listing(layout::BIN)
        .iter()
        .any(|path| files::name_of(path).contains(program) && holds(path, words))
}

pub fn has_quotas() -> bool {
    knows("qmail-local", "maildirsize")
}

pub fn has_patterns() -> bool {
    SIGNS_OF_PATTERNS.iter().any(|sign| knows("qmail-smtpd", sign))
}

/// Later patches wait to be told by `SMTPAUTH`.
pub fn offers_auth_unasked() -> bool {
    knows("qmail-smtpd", "AUTH ") && !knows("qmail-smtpd", "SMTPAUTH")
}

/// A file that has lain unread for years must not come into force unnoticed.
pub fn refuse_dormant_files() -> Result<()> {
    let mut dormant = Vec::new();
    for (program, names) in PATCHED_FILES {
        let present = names.iter().filter(|name| layout::in_control(name).exists());
        dormant.extend(present.filter(|name| !knows(program, name)).map(|name| format!("control/{name}")));
    }
    ensure!(
        dormant.is_empty(),
        "this qmail never read {}, and NextMail would; remove or rename each first, and put it back \
         afterwards if you want it in force",
        dormant.join(", ")
    );
    Ok(())
}
