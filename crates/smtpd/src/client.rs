//! Who is at the other end, and what the site allows them.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

use bstr::BString;
use nextmail_qmqp::Protocol;
use nextmail_smtp::server::Reply;

use crate::SmtpdSettings;
use crate::variables::Variables;

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Smtp,
    Netstrings(Protocol),
}

impl Service {
    pub const QMQP: Self = Self::Netstrings(Protocol::Qmqp);
    pub const ALL: [Self; 3] = [Self::Smtp, Self::QMQP, Self::Netstrings(Protocol::Qmtp)];

    /// As in `control/listen` and `control/tcprules`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Smtp => "smtp",
            Self::Netstrings(Protocol::Qmqp) => "qmqp",
            Self::Netstrings(Protocol::Qmtp) => "qmtp",
        }
    }
}

pub struct Client {
    pub service: Service,
    /// A one-shot server may not be told.
    pub ip: Option<IpAddr>,
    /// The address that it connected to.
    pub server_ip: Option<IpAddr>,
    /// If it may relay without a login: what is added to its recipients.
    pub relay_suffix: Option<BString>,
    pub login: Option<BString>,
    /// What every recipient gets, unless it logs in.
    pub refusal: Option<Reply>,
    /// Whether its mail goes through a `QMAILQUEUE` program.
    pub is_filtered: bool,
}

impl Client {
    /// `has_own_rule` is whether tcprules allow it explicitly, which is enough for QMQP alone.
    pub fn new(
        service: Service,
        ip: Option<IpAddr>,
        settings: &SmtpdSettings,
        variables: &Variables<'_>,
        has_own_rule: bool,
    ) -> Self {
        let is_listed = ip.is_some_and(|ip| settings.relay_clients.contains(ip));
        let may_relay = is_listed || has_own_rule && service == Service::QMQP;
        Self {
            service,
            ip,
            server_ip: None,
            relay_suffix: variables.get("RELAYCLIENT").or(may_relay.then(BString::default)),
            login: None,
            refusal: variables.refusal(),
            is_filtered: false,
        }
    }

    /// `None` for a stranger.
    pub fn relay_suffix(&self) -> Option<&[u8]> {
        if self.login.is_some() { Some(b"") } else { self.relay_suffix.as_ref().map(|suffix| &suffix[..]) }
    }

    pub fn is_trusted(&self) -> bool {
        self.relay_suffix().is_some()
    }

    /// What a queue program is told, beyond what it inherits.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let names = ["TCPREMOTEINFO", "SMTPAUTHUSER", "SMTP_AUTH_USER"];
        let login = self.login.iter().flat_map(|login| names.map(|name| (name, &login[..])));
        let all = login.chain(self.relay_suffix().map(|suffix| ("RELAYCLIENT", suffix)));
        all.map(|(name, value)| (name.into(), OsStr::from_bytes(value).into())).collect()
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(ip) => ip.fmt(f),
            None => f.write_str("unknown"),
        }
    }
}
