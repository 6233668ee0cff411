//! `control/tcprules`, which names a compiled tcprules file for each service, and the rules in those.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::{BStr, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::{Control, Settings, listen, text};

/// Each service with its cdb file. The last line for a service wins.
#[derive(Default)]
pub struct TcpRules(pub Vec<(&'static str, PathBuf)>);

/// What tcpserver would know of a client.
#[derive(Default)]
pub struct Caller<'a> {
    pub ip: &'a [u8],
    pub host: Option<&'a [u8]>,
    pub info: Option<&'a [u8]>,
}

/// The default is what a client gets when no rule matches.
#[derive(Default, Serialize, Deserialize)]
pub struct Rule {
    pub denies: bool,
    /// Whether it was written for some clients, rather than for all the rest.
    pub is_explicit: bool,
    pub variables: Vec<(OsString, OsString)>,
}

impl Settings for TcpRules {
    fn read(control: &mut Control) -> Self {
        let parse = |entry: &BStr| {
            let (name, path) = text(entry)?
                .split_once([' ', '\t'])
                .ok_or_else(|| format!("{entry:?} is not SERVICE PATH, such as smtp /etc/tcp.smtp.cdb"))?;
            Ok((listen::service(&name.to_ascii_lowercase())?, path.trim_start().into()))
        };
        Self(control.list("tcprules", parse).unwrap_or_default())
    }
}

impl TcpRules {
    pub fn file(&self, service: &str) -> Option<&PathBuf> {
        self.0.iter().rev().find(|(name, _)| *name == service).map(|(_, path)| path)
    }

    /// Opens the file afresh, as tcpserver does. A missing one is an error.
    pub fn find(&self, service: &str, caller: &Caller<'_>) -> io::Result<Rule> {
        let Some(path) = self.file(service) else { return Ok(Rule::default()) };
        let look = || {
            let table = cdb2::CDB::open(path)?;
            for key in caller.keys() {
                if let Some(value) = table.get(&key) {
                    return Rule::parse(&value?, !key.is_empty());
                }
            }
            Ok(Rule::default())
        };
        look().map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
    }
}

impl Caller<'_> {
    /// Best first.
    fn keys(&self) -> Vec<Vec<u8>> {
        let named = |host: &[u8]| [b"=", host].concat();
        let exact = [Some(self.ip.to_vec()), self.host.map(named)].into_iter().flatten();
        let with_info = exact.clone().filter_map(|key| Some([self.info?, b"@", &key].concat()));
        // The forks that know IPv6 end a prefix with a colon.
        let ends = (0..self.ip.len()).rev().filter(|&end| b".:".contains(&self.ip[end]));
        let suffixes = self
            .host
            .into_iter()
            .flat_map(|host| host.find_iter(".").chain([host.len()]).map(move |start| named(&host[start..])));
        let prefixes = ends.map(|end| self.ip[..=end].to_vec());
        with_info.chain(exact).chain(prefixes).chain(suffixes).chain([Vec::new()]).collect()
    }
}

impl Rule {
    pub fn parse(value: &[u8], is_explicit: bool) -> io::Result<Self> {
        let damaged = || io::Error::other("it is not the output of tcprules");
        let mut rule = Self { is_explicit, ..Self::default() };
        for record in value.split_inclusive(|&byte| byte == 0) {
            match record {
                b"D\0" => rule.denies = true,
                [b'+', setting @ .., 0] => {
                    let (name, value) = setting.split_once_str("=").ok_or_else(damaged)?;
                    rule.variables.push((OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into()));
                }
                _ => return Err(damaged()),
            }
        }
        Ok(rule)
    }

    pub fn variable(&self, name: &str) -> Option<&OsString> {
        self.variables.iter().rev().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    pub fn allows_explicitly(&self) -> bool {
        self.is_explicit && !self.denies
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_in_tcpservers_order() {
        let caller = Caller { ip: b"1.2.3.4", host: Some(b"a.b.c"), info: Some(b"joe") };
        assert_eq!(
            bstr::join(" ", caller.keys()).as_bstr(),
            "joe@1.2.3.4 joe@=a.b.c 1.2.3.4 =a.b.c 1.2.3. 1.2. 1. =.b.c =.c = "
        );
    }
}
