//! `nextmail user`.

use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use argon2::Argon2;
use argon2::password_hash::PasswordHasher;
use bstr::ByteSlice;
use nextmail_directory::{Account, Domain, Store};
use nextmail_install::as_user;
use nextmail_mail::Quota;
use nextmail_maildir::Maildir;
use nextmail_system::{clock, disk};

use crate::names;
use crate::site::Site;

pub const POSTMASTER: &str = "postmaster";

const LONGEST_PASSWORD: usize = 1024;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create an account and its Maildir
    Add {
        address: String,
        #[command(flatten)]
        password: Password,
        /// The most that it may store, such as 2G or 2G,50000C (C counts messages)
        #[arg(long, value_parser = parse_quota, default_value = "none")]
        quota: Quota,
    },
    /// List the accounts, of one domain or of all
    List {
        domain: Option<String>,
        /// One JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Print the path of an account's Maildir
    Maildir { address: String },
    /// Change an account's password
    Passwd {
        address: String,
        #[command(flatten)]
        password: Password,
    },
    /// Change an account's quota
    Quota {
        address: String,
        /// Such as 2G, 2G,50000C or none
        #[arg(value_parser = parse_quota)]
        quota: Quota,
    },
    /// Remove an account; its mail is moved aside, not erased
    Delete { address: String },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Password {
    /// Read the password from the first line of standard input
    #[arg(long)]
    password_stdin: bool,
    /// Store this crypt(3) or Argon2 hash as it is
    #[arg(long, value_name = "HASH")]
    password_hash: Option<String>,
}

fn parse_quota(text: &str) -> Result<Quota, &'static str> {
    // A bare 500 could be meant as bytes, megabytes or messages.
    let has_units =
        text.split(',').all(|part| part.trim() == "0" || part.trim().ends_with(char::is_alphabetic));
    Quota::parse(text)
        .filter(|_| has_units)
        .ok_or("write a whole number with K, M, G or T, such as 1500M; or none")
}

impl Password {
    fn hash(self) -> Result<String> {
        let Some(hash) = self.password_hash else {
            let mut line = Vec::new();
            io::stdin().lock().take(LONGEST_PASSWORD as u64 + 3).read_until(b'\n', &mut line)?;
            return hash_password(ByteSlice::lines(&line[..]).next().unwrap_or_default());
        };
        let is_des = hash.len() == 13
            && hash.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./".contains(&byte));
        let is_modular = hash.starts_with('$')
            && hash.split('$').count() >= 4
            && hash.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            is_des || is_modular,
            "that is not a password hash such as $6$salt$...; did the shell eat its dollar signs?"
        );
        Ok(hash)
    }
}

/// Argon2id.
pub fn hash_password(password: &[u8]) -> Result<String> {
    ensure!(!password.is_empty(), "the password is empty");
    ensure!(password.len() <= LONGEST_PASSWORD, "the password is over {LONGEST_PASSWORD} bytes");
    Ok(Argon2::default().hash_password(password)?.to_string())
}

impl Command {
    pub fn run(self, site: &Site) -> Result<()> {
        match self {
            Self::Add { address, password, quota } => add(site, &address, &password.hash()?, quota),
            Self::List { domain, json } => list(site, domain.as_deref(), json),
            Self::Maildir { address } => {
                Ok(writeln!(io::stdout(), "{}", maildir(site, &address)?.display())?)
            }
            Self::Passwd { address, password } => {
                let hash = password.hash()?;
                change(site, &address, |store, account| store.set_password(account, &hash)).map(drop)
            }
            Self::Quota { address, quota } => {
                let (domain, account) =
                    change(site, &address, |store, account| store.set_quota(account, quota))?;
                as_user(domain.owner, || Ok(maildir_of(&account).set_quota(quota)?))?;
                site.announce_change()
            }
            Self::Delete { address } => {
                ensure!(
                    names::account(&address)?.0 != POSTMASTER,
                    "every domain needs a postmaster; forward its mail with a .qmail file"
                );
                let (domain, account) = change(site, &address, Store::remove_account)?;
                site.announce_change()?;
                let moved = as_user(domain.owner, || move_aside(Path::new(&account.home)))?;
                Ok(writeln!(io::stdout(), "Its mail is now in {}", site.root.join(moved).display())?)
            }
        }
    }
}

pub fn add(site: &Site, address: &str, hash: &str, quota: Quota) -> Result<()> {
    site.check_committed()?;
    let (name, host) = names::account(address)?;
    let (domain, unclaimed) =
        site.with_directory(|store| Ok((find_domain(store, &host)?, store.account(&host, &name)?)))?;
    ensure!(unclaimed.as_ref().is_none_or(|account| !account.has_password), "{address} exists already");
    let quota = unclaimed.filter(|_| quota.is_unlimited()).map_or(quota, |account| account.quota);
    // The home comes first, so that mail is never taken for an account without one.
    let account = make_home(&domain, &name, quota)?;
    ensure!(
        site.with_directory(|store| store.add_account(&account, Some(hash)))?,
        "{address} exists already"
    );
    site.announce_change()
}

pub fn make_home(domain: &Domain, name: &str, quota: Quota) -> Result<Account> {
    let home = format!("{}/{name}", domain.home);
    let account =
        Account { domain: domain.name.clone(), name: name.into(), home, quota, has_password: false };
    as_user(domain.owner, || {
        maildir_of(&account).create().with_context(|| format!("cannot make {}", account.home))?;
        // A `.qmail` file of the domain's that names this Maildir knows only the limit written in it.
        maildir_of(&account).with_quota(quota).room()?;
        Ok(disk::sync_directory(Path::new(&domain.home))?)
    })?;
    Ok(account)
}

pub fn maildir(site: &Site, address: &str) -> Result<PathBuf> {
    let (_, account) = change(site, address, |_, _| Ok(true))?;
    Ok(site.root.join(maildir_of(&account).path()))
}

fn maildir_of(account: &Account) -> Maildir {
    Maildir::at(Path::new(&account.home).join("Maildir"))
}

fn find_domain(store: &Store, name: &str) -> Result<Domain> {
    store
        .domain(name)?
        .with_context(|| format!("there is no domain {name}; add it with `nextmail domain add {name}`"))
}

fn change(
    site: &Site,
    address: &str,
    work: impl FnOnce(&Store, &Account) -> Result<bool>,
) -> Result<(Domain, Account)> {
    let (name, host) = names::account(address)?;
    site.with_directory(|store| {
        let account =
            store.account(&host, &name)?.with_context(|| format!("there is no account {address}"))?;
        let domain = find_domain(store, &host)?;
        ensure!(work(store, &account)?, "there is no account {address}");
        Ok((domain, account))
    })
}

/// So that a later account of the same name does not inherit the mail.
pub fn move_aside(home: &Path) -> Result<PathBuf> {
    let name = home.file_name().unwrap_or_default().to_string_lossy();
    let aside = home.with_file_name(format!(".deleted.{}.{name:.200}", clock::since_epoch().as_micros()));
    std::fs::rename(home, &aside)
        .with_context(|| format!("it is deleted, but {} cannot be moved aside", home.display()))?;
    disk::sync_directory(&aside.join(".."))?;
    Ok(aside)
}

fn list(site: &Site, domain: Option<&str>, json: bool) -> Result<()> {
    let domain = domain.map(names::domain).transpose()?;
    let accounts = site.with_directory(|store| {
        domain.iter().try_for_each(|name| find_domain(store, name).map(drop))?;
        store.accounts(domain.as_deref())
    })?;
    let mut out = io::BufWriter::new(io::stdout());
    for account in accounts {
        let address = format!("{}@{}", account.name, names::shown_domain(&account.domain));
        let limit = |limit: u64| (limit > 0).then_some(limit);
        let facts = || {
            serde_json::json!({
                "address": address,
                "maildir": site.root.join(maildir_of(&account).path()),
                "quota_bytes": limit(account.quota.bytes),
                "quota_messages": limit(account.quota.messages),
                "has_password": account.has_password,
            })
        };
        if json { writeln!(out, "{}", facts()) } else { writeln!(out, "{address}") }?;
    }
    Ok(out.flush()?)
}
