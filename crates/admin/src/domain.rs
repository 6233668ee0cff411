//! `nextmail domain`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nextmail_control::{Control, layout};
use nextmail_directory::{Domain, Routing};
use nextmail_install::{as_user, make_directory, system_account};
use nextmail_mail::{Address, Quota, Route};
use nextmail_system::Ids;

use crate::site::Site;
use crate::{keys, names, user};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take mail for a domain, with a mailbox for its postmaster
    Add {
        domain: String,
        /// A system account, or UID:GID, to own its mailboxes [default: the vpopmail line of control/ids]
        #[arg(long, value_name = "USER")]
        owner: Option<String>,
    },
    /// List the domains
    List {
        /// One JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Stop taking mail for a domain; its mail is moved aside, not erased
    Delete {
        domain: String,
        /// Even if it has accounts besides the postmaster
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub fn run(self, site: &Site) -> Result<()> {
        match self {
            Self::Add { domain, owner } => {
                let owner = owner.map_or(Ok(site.accounts.vpopmail), |owner| parse_owner(&owner))?;
                add(site, &names::domain(&domain)?, owner)
            }
            Self::List { json } => list(site, json),
            Self::Delete { domain, force } => delete(site, &names::domain(&domain)?, force),
        }
    }
}

fn parse_owner(text: &str) -> Result<Ids> {
    let ids = match text.split_once(':') {
        Some((uid, gid)) => uid.parse().ok().zip(gid.parse().ok()).map(|(uid, gid)| Ids { uid, gid }),
        None => system_account(text)?,
    };
    ids.with_context(|| format!("{text:?} is neither a system account nor UID:GID"))
}

pub fn add(site: &Site, name: &str, owner: Ids) -> Result<()> {
    site.check_committed()?;
    if let Some(cause) = site.accounts.bar_to_owning_mail(owner) {
        anyhow::bail!("{owner} cannot own mail here: {cause}");
    }
    ensure!(site.with_directory(|store| store.domain(name))?.is_none(), "{name} exists already");
    let domain = Domain { name: name.into(), owner, home: format!("{}/{name}", layout::DOMAINS) };
    make_directory(Path::new(&domain.home), owner, 0o700)?;
    let postmaster = user::make_home(&domain, user::POSTMASTER, Quota::default())?;
    as_user(site.accounts.qmailp, || keys::write_dkim_key(name))?;
    site.with_directory(|store| {
        ensure!(store.add_domain(&domain, &postmaster)?, "{name} exists already");
        Ok(())
    })?;
    shadowing(&Control::default().examine().0, name).inspect(|cause| eprintln!("warning: {cause}"));
    Ok(())
}

/// Says so if control files take the domain's mail before the directory is asked.
pub fn shadowing(routing: &Routing, name: &str) -> Option<String> {
    // No user's name, so that a line for one address is not taken for the whole domain's.
    matches!(routing.route(&Address::join(b"", name.as_bytes())), Route::Local(_)).then(|| {
        format!("control/locals or control/virtualdomains claims {name}, so its accounts get no mail")
    })
}

fn list(site: &Site, json: bool) -> Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout());
    for Domain { name, owner, home } in site.with_directory(|store| store.domains())? {
        let (shown, home) = (names::shown_domain(&name), site.root.join(home));
        match json {
            true => writeln!(
                out,
                "{}",
                serde_json::json!({ "domain": shown, "ascii": name, "uid": owner.uid, "gid": owner.gid, "home": home })
            ),
            false => writeln!(out, "{shown}"),
        }?;
    }
    Ok(out.flush()?)
}

fn delete(site: &Site, name: &str, force: bool) -> Result<()> {
    let domain = site.with_directory(|store| {
        let domain = store.domain(name)?.with_context(|| format!("there is no domain {name}"))?;
        let users =
            store.accounts(Some(name))?.iter().filter(|account| account.name != user::POSTMASTER).count();
        ensure!(
            force || users == 0,
            "{name} still has accounts ({users}); delete them first, or give --force"
        );
        store.remove_domain(name).map(|_| domain)
    })?;
    site.announce_change()?;
    println!("Its mail is now in {}", site.root.join(user::move_aside(Path::new(&domain.home))?).display());
    Ok(())
}
