//! The one policy check: may this client send from this sender to this recipient?

use std::io;
use std::net::IpAddr;

use bstr::ByteSlice;
use nextmail_ipc::directory::{Claim, Presence, Standing};
use nextmail_mail::{Address, Origin, domain};
use nextmail_smtp::server::{Accepted, Reply};
use nextmail_system::log;

use crate::{Server, SmtpdSettings};

pub struct Client {
    pub ip: IpAddr,
    pub is_trusted: bool,
    /// The address that it connected to.
    pub server_ip: Option<IpAddr>,
}

impl Client {
    pub fn new(settings: &SmtpdSettings, ip: IpAddr) -> Self {
        Self { ip: ip.to_canonical(), is_trusted: settings.relay_clients.contains(ip), server_ip: None }
    }

    pub fn origin(&self) -> Origin {
        Origin::Network { client: self.ip, trusted: self.is_trusted }
    }
}

pub async fn check(
    server: &Server,
    settings: &SmtpdSettings,
    client: &Client,
    sender: &Address,
    mut address: Address,
) -> Result<Accepted, Reply> {
    let sender_domain = sender.domain().map(|_| [b"@", &sender.domain_key()[..]].concat().into());
    if [Some(sender.key()), sender_domain].iter().flatten().any(|key| settings.bad_senders.contains(key)) {
        return Err(Reply::new(553, "5.7.1", "Mail from that sender is refused here"));
    }
    let is_own = |ip| Some(ip) == client.server_ip || server.own_addresses.contains(&ip);
    if address.domain().and_then(domain::literal).is_some_and(is_own) {
        address = Address::join(address.local(), &settings.local_ip_host);
    }
    let standing = server.directory.standing(&address).await.map_err(cannot_tell)?;
    if !client.is_trusted && !is_open_to_strangers(settings, &address, &standing).map_err(cannot_tell)? {
        return Err(Reply::new(553, "5.7.1", "This host does not relay to that address"));
    }
    let room = match standing.presence.transpose() {
        // RFC 5321 §4.5.1: this one is always accepted.
        _ if address.as_bytes().eq_ignore_ascii_case(b"postmaster") => None,
        presence => match presence.map_err(cannot_tell)? {
            None => None,
            Some(Presence::Exists { room }) => room,
            Some(Presence::Unknown) => {
                return Err(Reply::new(550, "5.1.1", "There is no mailbox here by that name"));
            }
        },
    };
    Ok(Accepted { address, room })
}

fn is_open_to_strangers(
    settings: &SmtpdSettings,
    address: &Address,
    standing: &Standing,
) -> io::Result<bool> {
    let is_listed = |address: &Address| {
        let (key, Some(listed)) = (address.domain_key(), &settings.accepted_domains) else {
            return Ok(false);
        };
        if listed.covers(&key) {
            return Ok(true);
        }
        let Some(more) = settings.more_accepted_domains.current()? else { return Ok(false) };
        domain::wildcards(&key).find_map(|key| more.get(key)).transpose().map(|found| found.is_some())
    };
    let is_rewritten = standing.address.local() != address.local();
    let is_accepted = || Ok(address.domain().is_none() || is_listed(address)?);
    match standing.claim {
        Claim::Directory => Ok(true),
        Claim::ControlFiles if settings.accepted_domains.is_none() => Ok(true),
        Claim::ControlFiles => is_accepted(),
        // The next hop trusts us, and might route by these.
        Claim::Nothing if standing.address.local().find_byteset("%!@").is_some() => Ok(false),
        // After `percenthack`, both forms must pass.
        Claim::Nothing => Ok(is_accepted()? && (!is_rewritten || is_listed(&standing.address)?)),
    }
}

fn cannot_tell(cause: impl std::fmt::Display) -> Reply {
    log::warning(format_args!("cannot check a recipient: {cause}"));
    Reply::new(451, "4.3.0", "The recipient cannot be checked now; try again later")
}
