//! Domain names: one spelling for comparing them, and qmail's wildcards.

use std::net::IpAddr;

use bstr::{BString, ByteSlice};
use idna::AsciiDenyList;
use idna::uts46::{DnsLength, Hyphens, Uts46};

/// Lower case, with international names as punycode. A leading dot survives.
pub fn key(domain: &[u8]) -> BString {
    if !domain.is_ascii()
        && let Ok(ascii) = idna::domain_to_ascii_cow(domain, AsciiDenyList::EMPTY)
    {
        return ascii.as_ref().into();
    }
    domain.to_ascii_lowercase().into()
}

/// The key of a name that DNS can hold and a host can have.
pub fn host_name(name: &[u8]) -> Option<String> {
    let ascii = Uts46::new().to_ascii(name, AsciiDenyList::STD3, Hyphens::CheckFirstLast, DnsLength::Verify);
    ascii.ok().map(String::from)
}

/// The keys that can stand for `key` in a control file, best first: itself, then each `.suffix`.
pub fn wildcards(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::once(key).chain(key.find_iter(".").map(|dot| &key[dot..]))
}

/// The address in `[192.0.2.1]` or `[IPv6:2001:db8::1]` (RFC 5321 §4.1.3).
pub fn literal(domain: &[u8]) -> Option<IpAddr> {
    let inside = domain.strip_prefix(b"[")?.strip_suffix(b"]")?.to_str().ok()?.to_ascii_lowercase();
    inside.strip_prefix("ipv6:").unwrap_or(&inside).parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
}
