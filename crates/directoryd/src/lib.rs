//! `directoryd`: says where addresses lead, and connects callers to the owners' workers.

mod probes;
mod workers;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use anyhow::bail;
use nextmail_control::{Accounts, Settings, layout};
use nextmail_directory::{Found, Resolver};
use nextmail_ipc::directory::{
    Answer, BATCH, Claim, Destination, Located, Placement, Presence, Request, Standing,
};
use nextmail_ipc::mailbox::{Mailbox, Permit};
use nextmail_ipc::{Link, inherited};
use nextmail_mail::{Address, Outcome, Route, Verdict};
use nextmail_system::sandbox::Sandbox;
use nextmail_system::{Ids, process, signals};

use probes::Probes;
use workers::Workers;

/// What the C library reads to look up system accounts.
const NAME_SERVICE: [&str; 9] = [
    "/etc",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/run/systemd/userdb",
    "/run/userdb",
    "/var/db",
    "/var/lib/sss",
];

struct Directory {
    accounts: Accounts,
    resolver: Resolver,
    workers: Workers,
    probes: Probes,
}

pub fn run() -> anyhow::Result<()> {
    process::exit_on_panic();
    let mut sockets = nextmail_control::inherit()?;
    let listener: UnixListener = sockets.one(inherited::LISTENER)?;
    let accounts = Accounts::load()?;
    let read = [&NAME_SERVICE[..], &[layout::CONTROL, layout::USERS]].concat();
    // System accounts may come from a server.
    Sandbox { read: &read, write: &[layout::DIRECTORY], network: true }.enter()?;
    signals::drain_on_term()?;
    let workers = Workers::new(sockets.one(inherited::PARENT)?)?;
    let directory =
        Directory { accounts, resolver: Resolver::open(&accounts)?, workers, probes: Probes::default() };

    let allowance = |uid| match uid {
        _ if uid == accounts.qmaild.uid || uid == accounts.qmails.uid => 8192,
        _ if accounts.may_receive_mail(uid) => 2048,
        _ => 0,
    };
    nextmail_ipc::serve(&listener, allowance, |link, uid| directory.converse(link, uid))
}

fn answer<T>(result: anyhow::Result<T>) -> Answer<T> {
    result.map_err(|error| format!("{error:#}"))
}

impl Directory {
    fn converse(&self, mut link: Link, uid: u32) -> io::Result<()> {
        loop {
            let request = link.receive()?;
            let is_allowed = match request {
                Request::Recipient(_) => self.accounts.may_receive_mail(uid),
                _ => uid == self.accounts.qmails.uid,
            };
            if !is_allowed {
                return Err(io::Error::other("it made a request that is another program's"));
            }
            match request {
                Request::Recipient(address) => link.send(&answer(self.standing(&address))),
                Request::Place(destinations) => {
                    let placed =
                        destinations.into_iter().take(BATCH).map(|destination| self.place(destination));
                    link.send(&answer(placed.collect::<Result<Vec<_>, _>>()))
                }
                Request::Locate(route) => link.send(&answer(self.locate(&route))),
                Request::Worker(worker) => {
                    match self.may_own_mail(worker.owner).and_then(|()| Ok(self.workers.connect(worker)?)) {
                        Ok(socket) => link.send_with(&Answer::Ok(()), socket.as_fd()),
                        Err(error) => link.send(&answer::<()>(Err(error))),
                    }
                }
                Request::Reload => {
                    self.resolver.reload();
                    link.send(&Answer::Ok(()))
                }
            }?;
        }
    }

    fn standing(&self, address: &Address) -> anyhow::Result<Standing> {
        let (route, found) = self.resolver.route(address)?;
        let presence = |found| match found {
            Found::Mailbox(owner, mailbox) => {
                self.probes.presence(&self.workers, self.permit(owner, &mailbox)?)
            }
            _ => Ok(Presence::Unknown),
        };
        let routing = self.resolver.routing();
        let address = routing.complete(address);
        let claim = match route {
            Route::Hosted(_) => Claim::Directory,
            _ if routing.names(&address) => Claim::ControlFiles,
            _ => Claim::Nothing,
        };
        let presence = match found {
            _ if route.is_remote() => None,
            Found::Unchecked(_) => Some(self.resolver.find(&route).and_then(presence)),
            found => Some(presence(found)),
        };
        Ok(Standing { address, claim, presence: presence.map(answer) })
    }

    /// Fails only if the address cannot be routed. Other trouble comes out in `locate`, for that delivery alone.
    fn place(&self, destination: Destination) -> anyhow::Result<Placement> {
        let (route, found) = match destination {
            Destination::Unrouted(address) => self.resolver.route(&address)?,
            Destination::Routed(route) => {
                let found = self.resolver.glance(&route);
                (route, found)
            }
        };
        let (group, permit) = match found {
            Found::Mailbox(owner, mailbox) => (mailbox.home().clone(), self.permit(owner, &mailbox).ok()),
            Found::Unchecked(user) => (user, None),
            Found::Discard | Found::Nothing => (route.address().domain_key(), None),
        };
        Ok(Placement { route, group, permit })
    }

    fn locate(&self, route: &Route) -> anyhow::Result<Located> {
        Ok(match self.resolver.find(route)? {
            Found::Mailbox(owner, mailbox) => Ok(self.permit(owner, &mailbox)?),
            Found::Discard => {
                Err(Outcome::new(Verdict::Success, "Discarded: the address has no name before the @.\n"))
            }
            Found::Nothing | Found::Unchecked(_) => {
                Err(Outcome::failure("5.1.2", "That domain is no longer served here."))
            }
        })
    }

    fn permit(&self, owner: Ids, mailbox: &Mailbox) -> anyhow::Result<Permit> {
        self.may_own_mail(owner).map(|()| self.workers.permit(owner, mailbox))
    }

    fn may_own_mail(&self, owner: Ids) -> anyhow::Result<()> {
        match self.accounts.bar_to_owning_mail(owner) {
            None => Ok(()),
            Some(cause) => bail!("mail cannot be delivered as {owner}: {cause}"),
        }
    }
}
