//! `nextmail init`: a new installation. It touches nothing outside its root.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nextmail_control::{Accounts, layout, programs};
use nextmail_install::{
    FIRST_ID, as_user, choose_accounts, copy_program, directories, make_directory, make_store, set_owner,
    system_account,
};
use nextmail_system::{Ids, disk};

use crate::site::Site;
use crate::{domain, keys, names};

macro_rules! control_files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../control/", $name)))),*] };
}
const CONTROL_FILES: [(&str, &str); 17] = control_files!(
    "badmailfrom" "bouncehost" "concurrencylocal" "concurrencyremote" "databytes" "defaultdelivery"
    "defaulthost" "doublebouncehost" "envnoathost" "listen" "locals" "me" "rcpthosts" "relayclients"
    "smtproutes" "timeoutsmtpd" "virtualdomains"
);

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
    let accounts = match Ids::current() {
        caller if caller.is_root() => choose_accounts(options.first_id, system_account)?,
        caller => Accounts::shared(caller),
    };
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
        fill(&site, &domain, &host).inspect_err(|_| {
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

fn fill(site: &Site, domain: &str, host: &str) -> Result<()> {
    let (accounts, admin) = (&site.accounts, Ids::current());
    set_owner(Path::new("."), admin, 0o755)?;
    site.check_reachable()?;
    for (path, owner, mode) in directories(accounts) {
        make_directory(&path, owner, mode)?;
    }
    for (name, mode) in programs::all() {
        copy_program(name, mode, &layout::in_bin(name), accounts)?;
    }
    for (name, program) in programs::LINKS {
        symlink(program, layout::in_bin(name))?;
    }
    write_control_files(accounts, domain, host)?;
    nextmail_install::write_manual()?;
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
    make_store(accounts)?;
    domain::add(site, domain, accounts.vpopmail)?;
    Ok([layout::BIN, "."].into_iter().try_for_each(|path| disk::sync_directory(Path::new(path)))?)
}

fn write_control_files(accounts: &Accounts, domain: &str, host: &str) -> Result<()> {
    let write = |name: &str, text: &str| disk::replace(&layout::in_control(name), text.as_bytes(), 0o644);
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
