//! `nextmail init`: a new installation. It touches nothing outside its root.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nextmail_control::{Accounts, layout, programs};
use nextmail_directory::Store;
use nextmail_queue::Queue;
use nextmail_system::{Ids, disk};
use nix::unistd::User;

use crate::site::{Site, as_user};
use crate::{domain, keys, names};

macro_rules! control_files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../control/", $name)))),*] };
}
const CONTROL_FILES: [(&str, &str); 16] = control_files!(
    "badmailfrom" "bouncehost" "concurrencylocal" "concurrencyremote" "databytes" "defaultdelivery"
    "doublebouncehost" "envnoathost" "listen" "locals" "me" "rcpthosts" "relayclients" "smtproutes"
    "timeoutsmtpd" "virtualdomains"
);

/// Above `useradd`'s users and subordinate IDs, and above systemd's containers.
pub const FIRST_ID: u32 = 1_900_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// The first domain to take mail for
    #[arg(long, value_name = "DOMAIN")]
    pub domain: String,
    /// This host's name [default: mail.DOMAIN]
    #[arg(long, value_name = "NAME")]
    pub hostname: Option<String>,
    /// The first of eight IDs to take where qmail's accounts do not exist
    #[arg(long, value_name = "ID", default_value_t = FIRST_ID, value_parser = clap::value_parser!(u32).range(1..2_147_483_000))]
    pub first_id: u32,
}

impl Options {
    fn names(&self) -> Result<(String, String)> {
        let domain = names::domain(&self.domain)?;
        let host = names::domain(&self.hostname.clone().unwrap_or(format!("mail.{domain}")))?;
        Ok((domain, host))
    }
}

pub fn run(root: &Path, options: &Options) -> Result<()> {
    let (domain, host) = options.names()?;
    let built = std::env::current_exe()?.with_file_name("");
    let accounts = choose_accounts(options.first_id)?;
    let root = std::path::absolute(root)?;
    let missing: Vec<_> = root.ancestors().take_while(|path| !path.exists()).collect();
    let enter = || {
        missing.iter().rev().try_for_each(|path| make_directory(path, Ids::current(), 0o755))?;
        anyhow::Ok(std::env::set_current_dir(&root)?)
    };
    let install = || {
        enter().with_context(|| format!("cannot use {}", root.display()))?;
        ensure!(
            contents()?.is_empty(),
            "{} is not empty; `init` fills only an empty or missing directory",
            root.display()
        );
        let (site, before) = (Site { root: std::env::current_dir()?, accounts }, fs::metadata(".")?);
        fill(&site, &built, &domain, &host).inspect_err(|_| {
            // All of it is ours, and half an installation would be in the way of the next try.
            contents().into_iter().flatten().for_each(|path| _ = fs::remove_dir_all(path));
            let _ = set_owner(Path::new("."), Ids { uid: before.uid(), gid: before.gid() }, before.mode());
        })
    };
    install().inspect_err(|_| missing.iter().for_each(|path| _ = fs::remove_dir(path)))
}

pub fn print_next_steps(options: &Options) {
    let Ok((domain, host)) = options.names() else { return };
    println!("NextMail is set up for {domain}. With the same --root:\n");
    println!("  nextmail user add NAME@{domain} --password-stdin\n  nextmail run\n");
    println!("Publish an address record for {host}, and these:\n");
    println!("  {domain}. MX 10 {host}.\n  {domain}. TXT \"v=spf1 mx ~all\"");
}

fn contents() -> Result<Vec<std::path::PathBuf>> {
    let paths = fs::read_dir(".")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| !path.ends_with("lost+found")).collect())
}

fn choose_accounts(first_id: u32) -> Result<Accounts> {
    if !Ids::current().is_root() {
        return Ok(Accounts::shared(Ids::current()));
    }
    let mut ids = Accounts::NAMES.map(|_| Ids::current());
    for ((ids, name), number) in ids.iter_mut().zip(Accounts::NAMES).zip(first_id..) {
        let known = User::from_name(name)?.map(|user| Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw() });
        *ids = known.unwrap_or(Ids { uid: number, gid: number });
    }
    // The queue's group reads all mail, so these two alone have it, whatever the host's accounts say.
    let mut accounts = Accounts::separated(ids);
    accounts.qmails.gid = accounts.qmailq.gid;
    if accounts.qmailr.gid == accounts.qmailq.gid {
        accounts.qmailr.gid = accounts.qmaild.gid;
    }
    match accounts.flaw() {
        Some(flaw) => bail!("this host's qmail accounts cannot be used: {flaw}"),
        None => Ok(accounts),
    }
}

fn fill(site: &Site, built: &Path, domain: &str, host: &str) -> Result<()> {
    let (accounts, admin) = (&site.accounts, Ids::current());
    set_owner(Path::new("."), admin, 0o755)?;
    site.check_reachable()?;
    for directory in [layout::BIN, layout::CONTROL, layout::DOMAINS, layout::RUN, layout::USERS] {
        make_directory(Path::new(directory), admin, 0o755)?;
    }
    make_directory(Path::new(layout::DIRECTORY), accounts.qmailp, 0o700)?;
    make_directory(Path::new(keys::DOMAIN_KEYS), accounts.qmailp, 0o700)?;
    make_directory(Path::new(layout::ALIAS), accounts.alias, 0o700)?;
    Queue::at(layout::QUEUE).create(accounts.qmailq, accounts.qmails).context("cannot make the queue")?;

    for (name, mode) in programs::all() {
        let (source, copy) = (built.join(name), Path::new(layout::BIN).join(name));
        fs::copy(&source, &copy).with_context(|| format!("cannot copy {}", source.display()))?;
        set_owner(&copy, if name == programs::SET_ID { accounts.qmailq } else { admin }, mode)?;
    }
    for (name, program) in programs::LINKS {
        symlink(program, Path::new(layout::BIN).join(name))?;
    }
    write_control_files(accounts, domain, host)?;
    keys::write_certificate(host)?;
    as_user(accounts.alias, || {
        let forward = |name| {
            disk::replace(
                &Path::new(layout::ALIAS).join(name),
                format!("&postmaster@{domain}\n").as_bytes(),
                0o600,
            )
        };
        Ok([".qmail-postmaster", ".qmail-mailer-daemon", ".qmail-root"].into_iter().try_for_each(forward)?)
    })?;
    as_user(accounts.qmailp, || Store::create().map(drop))?;
    domain::add(site, domain, accounts.vpopmail)?;
    Ok([layout::BIN, "."].into_iter().try_for_each(|path| disk::sync_directory(Path::new(path)))?)
}

fn write_control_files(accounts: &Accounts, domain: &str, host: &str) -> Result<()> {
    let write = |name: &str, text: &str| {
        disk::replace(&Path::new(layout::CONTROL).join(name), text.as_bytes(), 0o644)
    };
    let listen = if accounts.separated { "smtp 0.0.0.0:25\nsmtp [::]:25" } else { "smtp 127.0.0.1:2525" };
    // `locals` would hide the domain's accounts.
    let locals = if host == domain { "" } else { host };
    for (name, template) in CONTROL_FILES {
        let values = [("@HOST@", host), ("@DOMAIN@", domain), ("@LISTEN@", listen), ("@LOCALS@", locals)];
        write(
            name,
            &values.iter().fold(template.to_owned(), |text, (mark, value)| text.replace(mark, value)),
        )?;
    }
    if accounts.separated {
        write(Accounts::FILE, &accounts.to_file())?;
    }
    Ok(())
}

/// Only inside a directory that the admin owns, where nobody else can have planted a link.
pub fn make_directory(path: &Path, owner: Ids, mode: u32) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
        made => made.with_context(|| format!("cannot make {}", path.display()))?,
    }
    set_owner(path, owner, mode)?;
    Ok(disk::sync_directory(&path.join(".."))?)
}

fn set_owner(path: &Path, owner: Ids, mode: u32) -> Result<()> {
    let set = || {
        chown(path, Some(owner.uid), Some(owner.gid))?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
        File::open(path)?.sync_all()
    };
    set().with_context(|| format!("cannot give {} to {owner}", path.display()))
}
