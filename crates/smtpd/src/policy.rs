//! The one policy check: may this client send from this sender to this recipient?

use std::io;
use std::net::IpAddr;

use bstr::ByteSlice;
use nextmail_ipc::directory::{Claim, Presence, Standing};
use nextmail_mail::{Address, domain};
use nextmail_smtp::server::{Accepted, Reply};
use nextmail_system::log;

use crate::SmtpdSettings;
use crate::visit::Visit;

/// What SMTP alone is subject to, as in qmail: the site's lists of bad clients and addresses.
pub fn screen(
    visit: &Visit,
    helo: Option<&[u8]>,
    sender: &Address,
    recipient: &Address,
) -> Result<(), Reply> {
    let Visit { settings, client, .. } = visit;
    if let Some(refusal) = client.refusal.as_ref().filter(|_| client.login.is_none()) {
        return Err(refusal.clone());
    }
    settings.bad_lists.check(client.is_trusted(), helo, sender, recipient)
}

/// Puts `localiphost` in place of a literal of one of this host's addresses.
pub fn name_own_address(visit: &Visit, address: Address) -> Address {
    let is_own = |ip: IpAddr| {
        Some(ip) == visit.client.server_ip || ip.is_unspecified() || visit.server.own_addresses.contains(&ip)
    };
    match address.domain().and_then(domain::literal).is_some_and(is_own) {
        true => Address::join(address.local(), &visit.settings.local_ip_host),
        false => address,
    }
}

pub async fn check(visit: &Visit, mut address: Address) -> Result<Accepted, Reply> {
    let Visit { server, settings, client, .. } = visit;
    if let Some(suffix @ [_, ..]) = client.relay_suffix() {
        address = Address::new([address.as_bytes(), suffix].concat());
    }
    let standing = server.directory.standing(settings, &address).await.map_err(cannot_tell)?;
    if !client.is_trusted() && !is_open_to_strangers(settings, &address, &standing).map_err(cannot_tell)? {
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
    // The next hop trusts us, and might route by these.
    let hides_a_route =
        !settings.session.is_lenient && standing.address.local().find_byteset("%!@").is_some();
    match standing.claim {
        Claim::Directory => Ok(true),
        Claim::ControlFiles if settings.accepted_domains.is_none() => Ok(true),
        Claim::ControlFiles => is_accepted(),
        Claim::Nothing if hides_a_route => Ok(false),
        // After `percenthack`, both forms must pass.
        Claim::Nothing => Ok(is_accepted()? && (!is_rewritten || is_listed(&standing.address)?)),
    }
}

fn cannot_tell(cause: impl std::fmt::Display) -> Reply {
    log::warning(format_args!("cannot check a recipient: {cause}"));
    Reply::new(451, "4.3.0", "The recipient cannot be checked now; try again later")
}
