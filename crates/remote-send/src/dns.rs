//! From a domain or a relay's name to the addresses to try, best first.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use hickory_resolver::{Resolver, TokioResolver};
use nextmail_mail::{Outcome, domain};
use nextmail_system::net;
use nextmail_system::watch::Stamp;
use parking_lot::Mutex;

use crate::RemoteSettings;
use crate::routes::{Relay, SMTP_PORT};

/// In one attempt, so that a domain cannot keep us busy for long.
const MOST_EXCHANGERS: usize = 16;
const MOST_ADDRESSES: usize = 10;

/// A new domain, or a mended one, is not held up by an old "no".
const LONGEST_NEGATIVE_ANSWER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    pub address: SocketAddr,
    pub preference: u16,
}

/// What a resolver was made from. A new round of retries starts with an empty cache.
type Source = (Vec<SocketAddr>, Stamp, u64);

#[derive(Default)]
pub struct Dns(Mutex<Option<(Source, TokioResolver)>>);

pub struct Lookup<'a> {
    pub dns: &'a Dns,
    pub settings: &'a RemoteSettings,
    pub retry_round: u64,
}

impl Lookup<'_> {
    /// By address records only, never MX, as in qmail.
    pub async fn relay(&self, Relay { host, port, .. }: &Relay) -> Result<Vec<Candidate>, Outcome> {
        let ips = match host.parse() {
            Ok(ip) => vec![ip],
            Err(_) => {
                let mut name = Name::from_str_relaxed(host).map_err(|error| unsure(host, error))?;
                // A short name may be in the search list.
                name.set_fqdn(host.contains('.'));
                self.addresses(&name).await.map_err(|error| unsure(host, error))?
            }
        };
        // The fault is this site's own, so the mail waits for it to be mended.
        if ips.is_empty() {
            return Err(Outcome::deferral(
                "4.4.4",
                format_args!("The relay {host} in control/smtproutes or authsenders has no address."),
            ));
        }
        Ok(ips
            .into_iter()
            .take(MOST_ADDRESSES)
            .map(|ip| Candidate { name: host.clone(), address: (ip, *port).into(), preference: 0 })
            .collect())
    }

    /// RFC 5321 §5.1.
    pub async fn exchangers(&self, domain: &[u8]) -> Result<Vec<Candidate>, Outcome> {
        let candidate = |name: &str, ip, preference| Candidate {
            name: name.into(),
            address: (ip, SMTP_PORT).into(),
            preference,
        };
        let is_me = self.own_address_test()?;
        if let Some(ip) = domain::literal(domain) {
            return if is_me(ip) { Err(mail_loop()) } else { Ok(vec![candidate(&ip.to_string(), ip, 0)]) };
        }
        let exchangers = self.mx_records(domain).await?;
        let answers = join_all(exchangers.iter().map(|(_, name)| self.addresses(name))).await;
        let (mut candidates, mut doubts, mut own_preference) = (Vec::new(), Vec::new(), None);
        for ((preference, name), answer) in exchangers.into_iter().zip(answers) {
            let name = name.to_ascii().trim_end_matches('.').to_owned();
            if name.as_bytes().eq_ignore_ascii_case(&self.settings.me)
                || answer.iter().flatten().any(|&ip| is_me(ip))
            {
                own_preference = Some(preference);
                break;
            }
            match answer {
                Ok(ips) => candidates.extend(ips.into_iter().map(|ip| candidate(&name, ip, preference))),
                Err(error) => doubts.push((preference, unsure(&name, error))),
            }
        }
        // Only hosts better than this one may be tried, or the mail would come back.
        let is_better = |preference| own_preference.is_none_or(|own| preference < own);
        candidates.retain(|candidate| is_better(candidate.preference));
        if candidates.is_empty() {
            let doubt =
                doubts.into_iter().find(|(preference, _)| is_better(*preference)).map(|(_, doubt)| doubt);
            let no_address = || Outcome::failure("5.4.4", "The domain has no mail server with an address.");
            return Err(doubt.or(own_preference.map(|_| mail_loop())).unwrap_or_else(no_address));
        }
        Ok(limit(candidates))
    }

    /// Sorted, with equals shuffled. A domain with no MX stands for itself.
    async fn mx_records(&self, domain: &[u8]) -> Result<Vec<(u16, Name)>, Outcome> {
        let no_such_domain = || Outcome::failure("5.1.2", "The recipient's domain does not exist.");
        let host =
            domain::host_name(domain.strip_suffix(b".").unwrap_or(domain)).ok_or_else(no_such_domain)?;
        let name = Name::from_ascii(format!("{host}.")).map_err(|_| no_such_domain())?;
        let mut records: Vec<_> = match self.records(&name, RecordType::MX).await {
            Err(error) if error.is_nx_domain() => return Err(no_such_domain()),
            Err(error) if error.is_no_records_found() => Vec::new(),
            records => records.map_err(|error| unsure(&host, error))?,
        }
        .into_iter()
        .filter_map(
            |record| if let RData::MX(mx) = record { Some((mx.preference, mx.exchange)) } else { None },
        )
        .collect();
        if records.is_empty() {
            return Ok(vec![(0, name)]);
        }
        records.retain(|(_, exchanger)| !exchanger.is_root());
        if records.is_empty() {
            return Err(Outcome::failure(
                "5.1.10",
                "The recipient's domain takes no mail: it has a null MX (RFC 7505).",
            ));
        }
        let shuffle = RandomState::new();
        records.sort_by_cached_key(|(preference, exchanger)| (*preference, shuffle.hash_one(exchanger)));
        records.truncate(MOST_EXCHANGERS);
        Ok(records)
    }

    /// IPv4 and IPv6 by turns, so that a broken family costs one try. Empty if there surely are none.
    async fn addresses(&self, name: &Name) -> Result<Vec<IpAddr>, NetError> {
        let (v4, v6) = tokio::join!(self.records(name, RecordType::A), self.records(name, RecordType::AAAA));
        let (mut found, mut doubt) = (Vec::new(), None);
        for answer in [v4, v6] {
            match answer {
                Ok(records) => found.extend(records.iter().filter_map(RData::ip_addr).enumerate()),
                Err(error) if error.is_no_records_found() => {}
                Err(error) => doubt = Some(error),
            }
        }
        found.sort_by_key(|(place, _)| *place);
        doubt
            .filter(|_| found.is_empty())
            .map_or_else(|| Ok(found.into_iter().map(|(_, ip)| ip.to_canonical()).collect()), Err)
    }

    async fn records(&self, name: &Name, kind: RecordType) -> Result<Vec<RData>, NetError> {
        let answer = self.resolver()?.lookup(name.clone(), kind).await?;
        Ok(answer.answers().iter().map(|record| record.data.clone()).collect())
    }

    fn resolver(&self) -> Result<TokioResolver, NetError> {
        let source =
            (self.settings.name_servers.clone(), Stamp::of(Path::new("/etc/resolv.conf")), self.retry_round);
        let mut current = self.dns.0.lock();
        if let Some((_, resolver)) = current.as_ref().filter(|(known, _)| *known == source) {
            return Ok(resolver.clone());
        }
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let mut builder = match &source.0[..] {
            [] => Resolver::builder_tokio()?,
            listed => {
                let config = ResolverConfig::from_name_servers(listed.iter().map(server).collect());
                Resolver::builder_with_config(config, TokioRuntimeProvider::default())
            }
        };
        builder.options_mut().negative_max_ttl = Some(LONGEST_NEGATIVE_ANSWER);
        Ok(current.insert((source, builder.build()?)).1.clone())
    }

    fn own_address_test(&self) -> Result<impl Fn(IpAddr) -> bool, Outcome> {
        let own = net::own_addresses().map_err(|error| {
            Outcome::deferral("4.3.0", format_args!("Cannot list this host's addresses: {error}."))
        })?;
        let RemoteSettings { also_me, not_me, .. } = self.settings;
        // Connecting to 0.0.0.0 reaches this host.
        Ok(move |ip: IpAddr| {
            (ip.is_unspecified() || own.contains(&ip) || also_me.contains(ip)) && !not_me.contains(ip)
        })
    }
}

/// Keeps the best few, and among them the first of each preference, so that a backup is reached.
fn limit(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    while candidates.len() > MOST_ADDRESSES {
        let spare = (1..candidates.len())
            .rev()
            .find(|&index| candidates[index].preference == candidates[index - 1].preference);
        candidates.remove(spare.unwrap_or(candidates.len() - 1));
    }
    candidates
}

pub fn mail_loop() -> Outcome {
    Outcome::failure(
        "5.4.6",
        "The domain's best mail server is this host, which is not set up to take its mail.",
    )
}

fn unsure(name: &str, error: impl std::fmt::Display) -> Outcome {
    Outcome::deferral("4.4.3", format_args!("Cannot look up {name} in the DNS: {error}."))
}
