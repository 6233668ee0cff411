//! The names that new domains and accounts may have.

use anyhow::{Context, Result, ensure};
use nextmail_mail::{domain, fold_name};
use unicode_normalization::char::is_combining_mark;

/// RFC 5321 §4.5.3.1.1.
const LONGEST_USER: usize = 64;

/// In key form.
pub fn domain(text: &str) -> Result<String> {
    let name = domain::host_name(text.trim().trim_end_matches('.').as_bytes());
    name.with_context(|| format!("{text:?} is not a domain name"))
}

/// As its owner writes it.
pub fn shown_domain(key: &str) -> String {
    idna::domain_to_unicode(key).0
}

/// The user and domain of an address, in key form. The user is also safe as the name of a directory.
pub fn account(address: &str) -> Result<(String, String)> {
    let (user, host) =
        address.trim().rsplit_once('@').with_context(|| format!("{address:?} is not USER@DOMAIN"))?;
    let user = fold_name(user.as_bytes()).to_string();
    let is_allowed = |c: char| c.is_alphanumeric() || is_combining_mark(c) || "-_+='&".contains(c);
    ensure!(
        user.split('.').all(|part| !part.is_empty() && part.chars().all(is_allowed))
            && !user.starts_with(['-', '+']),
        "{user:?} cannot be a user's name: use letters, digits, single dots inside, and - _ + = ' &"
    );
    ensure!(
        user.len() <= LONGEST_USER,
        "a user's name may have {LONGEST_USER} bytes, and {user:?} has {}",
        user.len()
    );
    Ok((user, domain(host)?))
}
