//! Limits on connections: in all, and from one stranger.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use nextmail_smtp::server::Reply;
use nextmail_system::log;
use parking_lot::Mutex;

use crate::SmtpdSettings;
use crate::client::Client;

/// A flood must not become a flood of log lines.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Admission(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    total: usize,
    strangers: HashMap<IpAddr, usize>,
    warned: Option<Instant>,
}

/// Held for as long as a connection is open.
pub struct Place<'a>(&'a Admission, Option<IpAddr>);

impl Admission {
    pub fn enter(&self, settings: &SmtpdSettings, client: &Client) -> Result<Place<'_>, Reply> {
        let network = client.ip.filter(|_| !client.is_trusted()).map(|ip| match ip {
            // One site has a whole /64.
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        });
        let mut counts = self.0.lock();
        let from_there = network.and_then(|network| counts.strangers.get(&network).copied()).unwrap_or(0);
        let (text, file) = if from_there >= settings.most_per_address {
            ("Too many connections from your address; try again later", "concurrencyperaddress")
        } else if counts.total >= settings.most_connections {
            ("Too many connections; try again later", "concurrencyincoming")
        } else {
            counts.total += 1;
            network.into_iter().for_each(|network| *counts.strangers.entry(network).or_default() += 1);
            return Ok(Place(self, network));
        };
        if counts.warned.is_none_or(|when| when.elapsed() > BETWEEN_WARNINGS) {
            counts.warned = Some(Instant::now());
            log::warning(format_args!("turned away {client}, and maybe others: control/{file} is reached"));
        }
        Err(Reply::new(421, "4.7.0", text))
    }

    /// Whether nine places in ten are taken.
    pub fn is_crowded(&self, settings: &SmtpdSettings) -> bool {
        self.0.lock().total >= settings.most_connections - settings.most_connections / 10
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.total -= 1;
        if let Some(network) = self.1
            && *counts.strangers.entry(network).and_modify(|count| *count -= 1).or_default() == 0
        {
            counts.strangers.remove(&network);
        }
    }
}
