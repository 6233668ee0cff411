//! `nextmail check`. A fault stops or endangers mail; a warning is only worth knowing.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nextmail_control::listen::Listeners;
use nextmail_control::{Accounts, Control, Settings, certificates, layout, programs};
use nextmail_directory::{Routing, Users};
use nextmail_oneshot::SitePrograms;
use nextmail_queue::Queue;
use nextmail_queue_manager::ManagerSettings;
use nextmail_remote_send::RemoteSettings;
use nextmail_smtpd::SmtpdSettings;
use nextmail_system::{Ids, sandbox};

use crate::domain::shadowing;
use crate::keys;
use crate::site::{Site, as_user};

#[derive(Default)]
struct Findings {
    faults: BTreeSet<String>,
    warnings: BTreeSet<String>,
    files_read: BTreeSet<PathBuf>,
}

pub fn run(root: &Path) -> Result<()> {
    let site = Site::enter(root)?;
    site.check_reachable()?;
    let mut findings = Findings::default();
    findings.control_files(&site.accounts)?;
    findings.certificates();
    findings.ownership(&site.accounts);
    if let Err(error) = findings.directory(&site) {
        findings.faults.extend(format!("{error:#}").lines().map(String::from));
    }
    findings.warnings.extend(sandbox::shortfall().map(String::from));

    findings.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    findings.faults.iter().for_each(|fault| eprintln!("fault: {fault}"));
    ensure!(findings.faults.is_empty(), "faults found: {}", findings.faults.len());
    println!("No faults found.");
    Ok(())
}

impl Findings {
    /// Reads settings as the program's own user does, so that a file it cannot read is found.
    fn read_as<T: Settings>(&mut self, user: Ids) -> Result<()> {
        let (faults, files): (Vec<String>, Vec<PathBuf>) = as_user(user, || {
            let mut control = Control::default();
            let faults = control.examine::<T>().1.iter().map(ToString::to_string).collect();
            Ok((faults, control.files().map(PathBuf::from).collect()))
        })?;
        self.faults.extend(faults);
        self.files_read.extend(files);
        Ok(())
    }

    fn control_files(&mut self, accounts: &Accounts) -> Result<()> {
        self.read_as::<Accounts>(accounts.qmailq)?;
        self.read_as::<Listeners>(Ids::current())?;
        self.read_as::<SmtpdSettings>(accounts.qmaild)?;
        self.read_as::<SitePrograms>(accounts.qmails)?;
        self.read_as::<Routing>(accounts.qmailp)?;
        self.read_as::<ManagerSettings>(accounts.qmails)?;
        self.read_as::<RemoteSettings>(accounts.qmailr)?;

        let (Listeners(listeners), _) = Control::default().examine();
        if listeners.is_empty() {
            self.warnings.insert("control/listen opens no port, so no mail can come in".into());
        }
        for listener in listeners.iter().filter(|listener| !listener.is_built()) {
            self.warnings.insert(format!("control/listen: this release has no {} service", listener.service));
        }
        let (smtpd, _): (SmtpdSettings, _) = Control::default().examine();
        if smtpd.relay_clients.covers_everyone() {
            self.faults.insert("control/relayclients: a /0 network lets anyone relay".into());
        }
        if smtpd.accepted_domains.is_none() {
            self.warnings.insert(
                "control/rcpthosts is missing, so strangers may send only to the domains served here".into(),
            );
        }
        let used_otherwise = [certificates::DEFAULT, certificates::BY_NAME, keys::DOMAIN_KEYS].map(Path::new);
        for entry in fs::read_dir(layout::CONTROL)? {
            let path = entry?.path();
            let is_source = self.files_read.contains(&path.with_added_extension("cdb"));
            if is_source {
                self.compiled(&path, &path.with_added_extension("cdb"));
            } else if !self.files_read.contains(&path) && !used_otherwise.contains(&path.as_path()) {
                self.warnings.insert(format!("{} is not read by this release", path.display()));
            }
        }
        self.compiled(&Path::new(layout::USERS).join("assign"), &Path::new(layout::USERS).join("cdb"));
        Ok(())
    }

    fn compiled(&mut self, source: &Path, table: &Path) {
        let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        if modified(source) > modified(table) {
            self.warnings.insert(format!(
                "{} has not been compiled to {}, which is what is read",
                source.display(),
                table.display()
            ));
        }
    }

    fn certificates(&mut self) {
        let files = certificates::read_all();
        if files.is_empty() {
            self.warnings.insert(format!("{} is missing, so STARTTLS is not offered", certificates::DEFAULT));
        }
        for file in files {
            self.faults
                .extend(nextmail_smtpd::parse_certificate(&file).err().map(|error| format!("{error:#}")));
            if file.path.metadata().is_ok_and(|found| found.mode() & 0o004 != 0) {
                self.faults.insert(format!("{} holds a key, and everyone can read it", file.path.display()));
            }
        }
    }

    fn ownership(&mut self, accounts: &Accounts) {
        let admin = if accounts.separated { Ids { uid: 0, gid: 0 } } else { accounts.qmailq };
        for (path, owner, mode) in Queue::at(layout::QUEUE).directories(accounts.qmailq, accounts.qmails) {
            self.expect(&path, owner, mode, 0o777);
        }
        self.expect(Path::new(layout::DIRECTORY), accounts.qmailp, 0o700, 0o777);
        self.expect(Path::new(keys::DOMAIN_KEYS), accounts.qmailp, 0o700, 0o777);
        if accounts.separated {
            self.expect(&Path::new(layout::BIN).join(programs::SET_ID), accounts.qmailq, 0o6711, 0o7777);
        }
        // Everyone must get through these, and nobody else may change them.
        let ordinary = programs::all().filter(|(name, _)| *name != programs::SET_ID);
        let programs = ordinary.map(|(name, _)| Path::new(layout::BIN).join(name));
        let directories =
            [".", layout::BIN, layout::CONTROL, layout::DOMAINS, layout::RUN].map(PathBuf::from);
        for path in directories.into_iter().chain(programs) {
            self.expect(&path, admin, 0o755, if accounts.separated { 0o023 } else { 0o002 });
        }
    }

    /// Of `mode`, only the bits in `mask` matter; and the group only if it is given a right to read.
    fn expect(&mut self, path: &Path, owner: Ids, mode: u32, mask: u32) {
        let shown = path.display();
        let is_right = |found: &fs::Metadata| {
            found.uid() == owner.uid
                && (found.mode() ^ mode) & mask == 0
                && (mode & mask & 0o040 == 0 || found.gid() == owner.gid)
        };
        self.faults.extend(match path.metadata() {
            Ok(found) if is_right(&found) => None,
            Ok(_) => Some(format!("{shown} should belong to {owner}, with mode {mode:o}")),
            Err(error) => Some(format!("{shown}: {error}")),
        });
    }

    fn directory(&mut self, site: &Site) -> Result<()> {
        let (routing, _): (Routing, _) = Control::default().examine();
        for domain in site.with_directory(|store| store.domains())? {
            self.expect(Path::new(&domain.home), domain.owner, 0o700, 0o702);
            self.faults.extend(shadowing(&routing, &domain.name));
        }
        as_user(site.accounts.qmailp, || Users::new(&site.root, site.accounts.alias).verify())
    }
}
