//! `control/listen`: the ports to open.

use std::net::SocketAddr;

use bstr::BStr;

use crate::{Control, Settings, text};

#[rustfmt::skip]
const SERVICES: [&str; 16] = [
    "smtp", "submission", "submissions", "qmqp", "qmtp", "pop3", "pop3s", "imap", "imaps", "sieve",
    "http", "https", "ftp", "sites", "api", "metrics",
];
const MAY_END_IN_TLS: [&str; 3] = ["sites", "api", "metrics"];

pub(crate) fn service(name: &str) -> Result<&'static str, String> {
    let service = SERVICES.into_iter().find(|service| *service == name);
    service.ok_or_else(|| format!("{name:?} is not a service; use one of {}", SERVICES.join(" ")))
}

pub struct Listeners(pub Vec<Listener>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listener {
    pub service: &'static str,
    pub address: SocketAddr,
}

impl Listener {
    /// Whether a program exists to serve it.
    pub fn is_built(&self) -> bool {
        ["smtp", "qmqp", "qmtp"].contains(&self.service)
    }

    fn parse(entry: &BStr) -> Result<Self, String> {
        let line = text(entry)?.to_ascii_lowercase();
        let (name, address) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, address] => (name, address),
            [name, address, "tls"] if MAY_END_IN_TLS.contains(&name) => (name, address),
            _ => return Err(format!("{entry:?} is not SERVICE ADDRESS:PORT, such as smtp 0.0.0.0:25")),
        };
        let service = service(name)?;
        let address =
            address.parse().ok().filter(|address: &SocketAddr| address.port() != 0).ok_or_else(|| {
                format!("{address:?} is not an IP address and port; write one such as 0.0.0.0:25 or [::]:25")
            })?;
        Ok(Self { service, address })
    }
}

impl Settings for Listeners {
    fn read(control: &mut Control) -> Self {
        let mut listeners = Vec::new();
        for listener in control.list("listen", |entry| Ok(Listener::parse(entry)?)).unwrap_or_default() {
            if !listeners.contains(&listener) {
                listeners.push(listener);
            }
        }
        Self(listeners)
    }
}
