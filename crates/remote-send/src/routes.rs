//! Relays that take the place of a domain's MX: `control/authsenders` and `control/smtproutes`.
//! A line may hold a password anywhere if it is mistyped, so no fault quotes one.

use bstr::{BStr, BString, ByteSlice};
use nextmail_control::{Control, Table};
use nextmail_mail::Address;

use crate::login::Login;

pub const SMTP_PORT: u16 = 25;

/// `None` is a line with no relay, which makes an exception to a wider one.
pub struct Routes {
    by_sender: Table<Option<Relay>>,
    by_domain: Table<Option<Relay>>,
}

pub struct Relay {
    /// A name or an IP address.
    pub host: String,
    pub port: u16,
    pub login: Option<Login>,
}

impl Routes {
    pub fn read(control: &mut Control) -> Self {
        Self {
            by_sender: Table::read_secret(control, "authsenders", Relay::parse),
            by_domain: Table::read_secret(control, "smtproutes", Relay::parse),
        }
    }

    pub fn files_with_passwords(&self) -> impl Iterator<Item = &'static str> {
        let tables = [("authsenders", &self.by_sender), ("smtproutes", &self.by_domain)].into_iter();
        tables
            .filter(|(_, table)| table.values().flatten().any(|relay| relay.login.is_some()))
            .map(|(name, _)| name)
    }

    pub fn find(&self, sender: &Address, domain: &[u8]) -> Option<&Relay> {
        let (table, own_domain) = (&self.by_sender, sender.domain_key());
        let by_sender = table
            .get(&sender.key())
            .or_else(|| table.get(&[b"@", &own_domain[..]].concat()))
            .or_else(|| table.for_domain(&own_domain));
        by_sender.and_then(Option::as_ref).or_else(|| self.by_domain.for_domain(domain)?.as_ref())
    }
}

impl Relay {
    /// What rests after failures. One user's wrong password holds up no other's mail.
    pub fn destination(&self) -> BString {
        let user = self.login.as_ref().map_or(&[][..], |login| &login.user);
        [format!("{}:{} ", self.host, self.port).as_bytes(), user].concat().into()
    }

    fn parse(value: &BStr) -> Result<Option<Self>, String> {
        let (place, login) = match value.split_at(value.find_byteset("| \t").unwrap_or(value.len())) {
            ([b'#', ..], _) => return Ok(None),
            (place, rest) => (place, parse_login(rest.trim_ascii())?),
        };
        let malformed = "the relay is not HOST or HOST:PORT; put an IPv6 address in brackets";
        let place = place.to_str().map_err(|_| malformed)?;
        let (host, port) = match place.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
            None => place.split_once(':').unwrap_or((place, "")),
        };
        let port = match port {
            "" => SMTP_PORT,
            digits => digits.parse().ok().filter(|&port| port != 0).ok_or(malformed)?,
        };
        if host.is_empty() && login.is_some() {
            return Err("a login needs a relay, or every recipient's server would get the password".into());
        }
        Ok((!host.is_empty()).then(|| Self { host: host.to_lowercase(), port, login }))
    }
}

/// The password is the rest of the line, whatever it holds.
fn parse_login(text: &[u8]) -> Result<Option<Login>, &'static str> {
    let parts = match text {
        [] | [b'#', ..] | b"|" | b"||" => return Ok(None),
        [b'|', rest @ ..] => rest.split_once_str("|"),
        _ => text.find_byteset(" \t").map(|end| (&text[..end], text[end..].trim_ascii())),
    };
    let (user, password) = parts
        .filter(|(user, password)| !user.is_empty() && !password.is_empty())
        .ok_or("after the relay, write |USER|PASSWORD, or the two with spaces, or nothing")?;
    Ok(Some(Login::new(user, password)))
}
