//! The kinds of list that control files hold.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use bstr::{BStr, BString, ByteSlice};
use ipnet::IpNet;
use nextmail_mail::{Address, domain};

use crate::reader::NOT_IN_DOMAINS;
use crate::{BadEntry, Control, text};

/// Refuses what could never match a domain.
fn domain_key(name: &str) -> Result<BString, String> {
    match name {
        _ if name.starts_with("*.") => Err(format!("{name:?} has a star; write {} instead", &name[1..])),
        _ if name.contains(NOT_IN_DOMAINS) || name.contains([':', '*']) && !name.starts_with('[') => {
            Err(format!("{name:?} is not a domain; write one to a line"))
        }
        _ => {
            Ok(domain::key(name.strip_suffix('.').filter(|name| !name.is_empty()).unwrap_or(name).as_bytes()))
        }
    }
}

/// Domains, one to a line.
#[derive(Default)]
pub struct DomainList(HashSet<BString>);

impl DomainList {
    pub fn read(control: &mut Control, name: &str) -> Option<Self> {
        let parse = |entry: &BStr| text(entry).and_then(domain_key).map_err(BadEntry::Ignored);
        Some(Self(control.list(name, parse)?.into_iter().collect()))
    }

    pub fn into_sorted(self) -> Vec<BString> {
        let mut keys = Vec::from_iter(self.0);
        keys.sort_unstable();
        keys
    }

    pub fn only(name: &[u8]) -> Self {
        Self([domain::key(name)].into())
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.contains(key.as_bstr())
    }

    /// Whether the domain, or a `.suffix` of it, is listed.
    pub fn covers(&self, key: &[u8]) -> bool {
        domain::wildcards(key).any(|key| self.contains(key))
    }
}

/// Lines of `key:value`, where the key is an address, a domain, a `.suffix` or empty.
pub struct Table<T>(HashMap<BString, T>);

impl<T> Table<T> {
    /// The last line for a key wins. A line with no colon is ignored; a bad value spoils the file.
    pub fn read(control: &mut Control, name: &str, parse: impl Fn(&BStr) -> Result<T, String>) -> Self {
        Self::read_rows(control, name, parse, |fault| fault)
    }

    /// For a file that holds passwords: no fault quotes a line, unless `parse` does.
    pub fn read_secret(
        control: &mut Control,
        name: &str,
        parse: impl Fn(&BStr) -> Result<T, String>,
    ) -> Self {
        Self::read_rows(control, name, parse, |fault| match fault {
            BadEntry::Ignored(_) => BadEntry::Ignored("it does not start with a key and a colon".into()),
            other => other,
        })
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    fn read_rows(
        control: &mut Control,
        name: &str,
        parse: impl Fn(&BStr) -> Result<T, String>,
        reword: impl Fn(BadEntry) -> BadEntry,
    ) -> Self {
        let row = |entry: &BStr| {
            let no_colon = || BadEntry::Ignored(format!("{entry:?} has no colon; write key:value"));
            let (key, value) = entry.split_once_str(":").ok_or_else(no_colon)?;
            let key = match key.trim_ascii() {
                address if address.contains(&b'@') => Address::new(address).key(),
                name => text(name.as_bstr()).and_then(domain_key).map_err(BadEntry::Ignored)?,
            };
            Ok((key, parse(value.trim_ascii().as_bstr())?))
        };
        Self(control.list(name, |entry| row(entry).map_err(&reword)).into_iter().flatten().collect())
    }

    pub fn get(&self, key: &[u8]) -> Option<&T> {
        self.0.get(key.as_bstr())
    }

    /// Tries the domain, each `.suffix` from the longest, then the empty key.
    pub fn for_domain(&self, key: &[u8]) -> Option<&T> {
        domain::wildcards(key).find_map(|key| self.get(key)).or_else(|| self.get(b""))
    }
}

/// IP addresses and networks, one to a line.
#[derive(Default)]
pub struct Networks(Vec<IpNet>);

impl Networks {
    pub fn read(control: &mut Control, name: &str) -> Self {
        let parse = |entry: &BStr| {
            let word = text(entry)?;
            let single = |_| word.parse().map(|ip: IpAddr| IpNet::from(ip.to_canonical()));
            word.parse().or_else(single).map_err(|_| {
                format!("{entry:?} is not an address or network; write one to a line, such as 192.0.2.0/24")
                    .into()
            })
        };
        Self(control.list(name, parse).unwrap_or_default())
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&ip.to_canonical()))
    }

    pub fn covers_everyone(&self) -> bool {
        self.0.iter().any(|network| network.prefix_len() == 0)
    }
}
