//! The control files that `remote-send` reads. A change holds from the next delivery.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bstr::{BStr, BString};
use nextmail_control::{Control, Networks, Settings, Table, text};

pub const SMTP_PORT: u16 = 25;

pub struct RemoteSettings {
    pub(crate) me: BString,
    pub(crate) helo: BString,
    /// `None` for a line that asks for ordinary MX routing.
    pub(crate) routes: Table<Option<Relay>>,
    /// Empty for the system's.
    pub(crate) name_servers: Vec<SocketAddr>,
    pub(crate) also_me: Networks,
    pub(crate) not_me: Networks,
    pub(crate) per_host: usize,
    pub(crate) connect_timeout: Duration,
    pub(crate) reply_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Relay {
    /// A name or an IP address.
    pub host: String,
    pub port: u16,
}

impl Settings for RemoteSettings {
    fn read(control: &mut Control) -> Self {
        let name_server = |entry: &BStr| {
            let word = text(entry)?;
            let parsed = word.parse().or_else(|_| word.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53)));
            Ok(parsed
                .map_err(|_| format!("{entry:?} is not ADDRESS:PORT, such as 127.0.0.1:53 or [::1]:53"))?)
        };
        Self {
            me: control.me(),
            helo: control.host_or_me("helohost"),
            routes: Table::read(control, "smtproutes", Relay::parse),
            name_servers: control.list("resolver", name_server).unwrap_or_default(),
            also_me: Networks::read(control, "moreipme"),
            not_me: Networks::read(control, "notipme"),
            per_host: control.number("concurrencyhost", 20).clamp(1, 10_000) as usize,
            connect_timeout: control.timeout("timeoutconnect", 60),
            reply_timeout: control.timeout("timeoutremote", 1200),
        }
    }
}

impl Relay {
    fn parse(value: &BStr) -> Result<Option<Self>, String> {
        let value = text(value)?;
        // The value is not shown: it may hold a password.
        if value.contains(['|', ' ', '\t']) {
            return Err(
                "this release cannot log in to a relay; write only DOMAIN:HOST or DOMAIN:HOST:PORT".into()
            );
        }
        let (host, port) = match value.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
            None => value.split_once(':').unwrap_or((value, "")),
        };
        let port = match port {
            "" => SMTP_PORT,
            digits => digits.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
                format!("{value:?} is not HOST or HOST:PORT; put an IPv6 address in brackets")
            })?,
        };
        Ok((!host.is_empty()).then(|| Self { host: host.to_lowercase(), port }))
    }
}
