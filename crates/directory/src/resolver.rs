//! Where an address leads. Control files decide first, then the directory.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use nextmail_control::{Accounts, Reloadable};
use nextmail_ipc::mailbox::{Mailbox, Target};
use nextmail_mail::{Address, Route, fold_name};
use nextmail_system::Ids;
use parking_lot::Mutex;

use crate::users::{Assignment, Users};
use crate::{Domain, Routing, Store};

/// A cut after this many separators is not tried, so that an address cannot ask for hundreds of lookups.
const MOST_SEPARATORS: usize = 32;

pub struct Resolver {
    routing: Reloadable<Routing>,
    users: Users,
    store: Mutex<Store>,
    root: PathBuf,
}

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum Found {
    Mailbox(Ids, Mailbox),
    /// Only a closer look can tell. This is the likely user.
    Unchecked(BString),
    /// The local part is empty, and qmail drops such mail.
    Discard,
    /// The domain has been deleted since the address was routed.
    Nothing,
}

impl Resolver {
    pub fn open(accounts: &Accounts) -> Result<Self> {
        let root = std::env::current_dir()?;
        let (routing, store) = (Reloadable::load()?, Mutex::new(Store::open()?));
        Ok(Self { routing, users: Users::new(&root, accounts.alias), store, root })
    }

    pub fn routing(&self) -> Arc<Routing> {
        self.routing.current()
    }

    pub fn reload(&self) {
        self.routing.reload();
    }

    /// Routes an address, and gives what a [`Self::glance`] would.
    pub fn route(&self, address: &Address) -> Result<(Route, Found)> {
        Ok(match self.routing.current().route(address) {
            Route::Remote(address) => match self.find_hosted(&address)? {
                Found::Nothing => (Route::Remote(address), Found::Nothing),
                found => (Route::Hosted(address), found),
            },
            route => {
                let found = self.glance(&route);
                (route, found)
            }
        })
    }

    /// Never gives `Unchecked`.
    pub fn find(&self, route: &Route) -> Result<Found> {
        self.look(route, true)
    }

    /// Neither fails nor waits on the name service or a home directory: it gives `Unchecked` instead.
    pub fn glance(&self, route: &Route) -> Found {
        self.look(route, false).unwrap_or(Found::Unchecked(BString::default()))
    }

    fn look(&self, route: &Route, may_look_at_homes: bool) -> Result<Found> {
        let address = match route {
            Route::Remote(_) => return Ok(Found::Nothing),
            Route::Hosted(address) => return self.find_hosted(address),
            Route::Local(address) if address.local().is_empty() => return Ok(Found::Discard),
            Route::Local(address) => address,
        };
        let Assignment { owner, target } = match self.users.assigned(address.local())? {
            Some(assignment) => assignment,
            None if may_look_at_homes => self.users.system_user(address.local())?,
            None => {
                return Ok(Found::Unchecked(fold_name(
                    address.local().split_str("-").next().unwrap_or_default(),
                )));
            }
        };
        let routing = self.routing.current();
        Ok(Found::Mailbox(
            owner,
            Mailbox::Qmail {
                target: addressed(target, address),
                default_delivery: routing.default_delivery.clone(),
                obeys_maildirsize: routing.quota_policy.obeys_maildirsize,
            },
        ))
    }

    fn find_hosted(&self, address: &Address) -> Result<Found> {
        let store = self.store.lock();
        store.snapshot(|| self.find_in(&store, address))
    }

    /// The account is the longest name that the local part starts with, up to a `-` or `+`.
    fn find_in(&self, store: &Store, address: &Address) -> Result<Found> {
        let domain = address.domain_key().to_str().ok().map(|name| store.domain(name)).transpose()?;
        let Some(Domain { name: domain, owner, home }) = domain.flatten() else { return Ok(Found::Nothing) };
        let local = address.local();
        let target = |user: &str, home: &str, dash: &str, extension: &[u8]| {
            let home = self.root.join(home).into_os_string().into_encoded_bytes().into();
            addressed(
                Target {
                    user: user.into(),
                    home,
                    dash: dash.into(),
                    extension: extension.into(),
                    ..Target::default()
                },
                address,
            )
        };
        let separators =
            (0..local.len()).filter(|&index| b"-+".contains(&local[index])).take(MOST_SEPARATORS);
        let mut account = None;
        for cut in separators.chain([local.len()]).collect::<Vec<_>>().into_iter().rev() {
            let Ok(name) = String::from_utf8(fold_name(&local[..cut]).into()) else { continue };
            if let Some(found) = store.account(&domain, &name)? {
                let (dash, extension) =
                    local.get(cut + 1..).map_or(("", &[][..]), |extension| ("-", extension));
                account = Some((target(&found.name, &found.home, dash, extension), found.quota));
                break;
            }
        }
        Ok(Found::Mailbox(owner, Mailbox::Hosted { domain: target(&domain, &home, "-", local), account }))
    }
}

fn addressed(target: Target, address: &Address) -> Target {
    Target { local: address.local().into(), host: address.domain().unwrap_or_default().into(), ..target }
}
