//! `nextmail check`. A fault stops or endangers mail; a warning is only worth knowing.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use nextmail_adopt::services::{self, Kind, Service};
use nextmail_adopt::{audit, is_same_file};
use nextmail_control::listen::Listeners;
use nextmail_control::tcprules::{Caller, TcpRules};
use nextmail_control::{Accounts, Cdb, Control, Effect, Faults, Settings, certificates, layout, programs};
use nextmail_directory::Routing;
use nextmail_install::{DOMAIN_KEYS, as_user};
use nextmail_queue::Queue;
use nextmail_remote_send::RemoteSettings;
use nextmail_smtpd::{HONOURED_VARIABLES, SmtpdSettings};
use nextmail_system::{Ids, disk, sandbox};

use crate::domain::shadowing;
use crate::owners;
use crate::readers::{self, Reader};
use crate::site::Site;

/// Control files that only run scripts read.
const FOR_RUN_SCRIPTS: [&str; 3] = ["concurrencyincoming", "defaultdelivery", "softlimit"];

/// Protections that a 0 in their control file turns off, as adoption does.
const WORTH_TURNING_ON: [(&str, &str); 3] = [
    ("databytes", "limit the size of messages"),
    ("maxrcpt", "limit the recipients of a message"),
    ("maildirquota", "enforce the quotas in maildirsize files"),
];

#[derive(Default)]
pub struct Findings {
    /// The faults that stop mail or open a relay, and so stop an adoption.
    pub broken: BTreeSet<String>,
    faults: BTreeSet<String>,
    warnings: BTreeSet<String>,
    advice: BTreeSet<String>,
    files_read: BTreeSet<PathBuf>,
}

pub fn run(root: &Path) -> Result<()> {
    let site = Site::enter(root)?;
    site.check_reachable()?;
    let services = services::find(&site.accounts);
    let mut findings = Findings::of_configuration(&site.accounts, &services)?;
    findings.delivery(&site.accounts, &services);
    findings.ownership(&site.accounts);
    for result in [findings.directory(&site), findings.handover(&site.accounts)] {
        findings.faults.extend(result.err().iter().flat_map(lines));
    }
    findings.print();
    let faults = findings.broken.len() + findings.faults.len();
    ensure!(faults == 0, "faults found: {faults}");
    println!("No faults found.");
    Ok(())
}

/// Otherwise the ports would open, and nothing would answer on them.
pub fn daemons_can_start(accounts: &Accounts) -> Result<()> {
    fn load<T: Settings>() -> Result<()> {
        let faults = Control::default().examine::<T>().1.into_iter();
        let fatal: Vec<_> = faults.filter(|fault| fault.effect == Effect::Fatal).collect();
        if fatal.is_empty() { Ok(()) } else { Err(Faults(fatal).into()) }
    }
    as_user(accounts.qmaild, load::<SmtpdSettings>)?;
    as_user(accounts.qmailp, load::<Routing>)?;
    as_user(accounts.qmails, load::<nextmail_queue_manager::ManagerSettings>)?;
    as_user(accounts.qmailr, load::<RemoteSettings>)
}

fn lines(error: &anyhow::Error) -> Vec<String> {
    format!("{error:#}").lines().map(String::from).collect()
}

/// Root can read the file, so a refusal would puzzle the admin.
fn naming_reader(fault: String, accounts: &Accounts, user: Ids) -> String {
    match accounts.name_of(user.uid).filter(|_| fault.contains("Permission denied")) {
        Some(name) => format!("{fault}; {name} ({user}) must be able to read it"),
        None => fault,
    }
}

fn is_public(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.mode() & 0o004 != 0)
}

impl Findings {
    /// All that can be said of a site whether qmail or NextMail runs it.
    pub fn of_configuration(accounts: &Accounts, services: &[Service]) -> Result<Self> {
        let mut findings = Self::default();
        readers::all(accounts)
            .into_iter()
            .try_for_each(|(user, reader)| findings.read_as(accounts, user, reader))?;
        findings.receiving(services);
        findings.unread_files(accounts)?;
        findings.certificates();
        findings.tables(accounts);
        findings.passwords();
        findings.warnings.extend(audit::warnings(services, accounts, HONOURED_VARIABLES));
        findings.warnings.extend(sandbox::shortfall().map(String::from));
        Ok(findings)
    }

    /// The lesser faults, such as a line that is ignored, do no more harm than they did under qmail.
    pub fn for_adoption(mut self) -> Self {
        self.warnings.append(&mut self.faults);
        self
    }

    pub fn print(&self) {
        self.advice.iter().for_each(|advice| eprintln!("advice: {advice}"));
        self.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        self.broken.union(&self.faults).for_each(|fault| eprintln!("fault: {fault}"));
    }

    /// Reads settings as the program's own user does, so that a file it cannot read is found.
    fn read_as(&mut self, accounts: &Accounts, user: Ids, reader: Reader) -> Result<()> {
        let (faults, files): (Vec<(String, bool)>, Vec<PathBuf>) = as_user(user, || {
            let mut control = Control::default();
            let faults = reader(&mut control)
                .iter()
                .map(|fault| (fault.to_string(), fault.effect == Effect::LineIgnored))
                .collect();
            Ok((faults, control.files().map(PathBuf::from).collect()))
        })?;
        for (fault, line_ignored) in faults {
            if line_ignored { &mut self.faults } else { &mut self.broken }
                .insert(naming_reader(fault, accounts, user));
        }
        self.files_read.extend(files);
        Ok(())
    }

    /// Opens each compiled table as the user that needs it.
    fn tables(&mut self, accounts: &Accounts) {
        let mut open = |user: Ids, work: &dyn Fn() -> Result<Vec<String>>| {
            let faults = as_user(user, work).unwrap_or_else(|error| lines(&error));
            self.broken.extend(faults.into_iter().map(|fault| naming_reader(fault, accounts, user)));
        };
        open(accounts.qmailp, &|| owners::refused(accounts));
        open(accounts.qmaild, &|| {
            let (rules, _): (TcpRules, _) = Control::default().examine();
            let errors =
                rules.0.iter().filter_map(|(service, _)| rules.find(service, &Caller::default()).err());
            let mut faults: Vec<_> = errors.map(|error| format!("control/tcprules: {error}")).collect();
            if layout::in_control("rcpthosts").exists() {
                faults.extend(
                    Cdb::new(layout::in_control("morercpthosts.cdb"))
                        .current()
                        .err()
                        .map(|error| error.to_string()),
                );
            }
            Ok(faults)
        });
    }

    fn passwords(&mut self) {
        let (remote, _): (RemoteSettings, _) = Control::default().examine();
        for name in remote.files_with_passwords().filter(|name| is_public(&layout::in_control(name))) {
            self.warnings.insert(format!(
                "control/{name} holds a password, and everyone can read it; give it to qmailr with mode 600"
            ));
        }
    }

    fn delivery(&mut self, accounts: &Accounts, services: &[Service]) {
        let was_adopted =
            nextmail_adopt::is_revertible() || services.iter().any(|service| service.kind == Kind::Send);
        if was_adopted && accounts.separated && !nextmail_adopt::is_delivering(accounts) {
            self.warnings.insert("no qmail-send or supervisor is running, so nothing delivers mail".into());
        }
        if disk::is_script(&layout::in_bin("qmail-local")) {
            self.warnings.insert("bin/qmail-local is a script, and deliveries do not pass through it".into());
        }
    }

    fn receiving(&mut self, services: &[Service]) {
        let (Listeners(listeners), _) = Control::default().examine();
        if services.iter().any(|service| service.kind == Kind::Smtp) {
            self.advice.insert(
                "control/listen and `nextmail run` serve SMTP confined, and without a process for each client".into(),
            );
        } else if listeners.is_empty() {
            self.warnings.insert("control/listen opens no port, and no SMTP service was found".into());
        }
        for listener in listeners.iter().filter(|listener| !listener.is_built()) {
            self.warnings.insert(format!("control/listen: this release has no {} service", listener.service));
        }
        let (smtpd, _): (SmtpdSettings, _) = Control::default().examine();
        if smtpd.relay_clients.covers_everyone() {
            self.broken.insert("control/relayclients: a /0 network lets anyone relay".into());
        }
        if smtpd.accepted_domains.is_none() {
            self.warnings.insert(
                "control/rcpthosts is missing, so strangers may send only to the domains served here \
                 (qmail would relay for them)"
                    .into(),
            );
        }
        for (name, use_of_it) in WORTH_TURNING_ON {
            if Control::default().number(name, 1) == 0 {
                self.advice.insert(format!("control/{name} is 0; remove it to {use_of_it}"));
            }
        }
    }

    fn unread_files(&mut self, accounts: &Accounts) -> Result<()> {
        let mut used_otherwise = FOR_RUN_SCRIPTS.map(layout::in_control).to_vec();
        used_otherwise.extend([certificates::DEFAULT, certificates::BY_NAME].map(PathBuf::from));
        // With another owner it is a patched qmail's, and holds keys that nothing here signs with.
        if fs::metadata(DOMAIN_KEYS).is_ok_and(|found| found.uid() == accounts.qmailp.uid) {
            used_otherwise.push(DOMAIN_KEYS.into());
        }
        for entry in fs::read_dir(layout::CONTROL)? {
            let path = entry?.path();
            let is_source = self.files_read.contains(&path.with_added_extension("cdb"));
            if is_source {
                self.compiled(&path, &path.with_added_extension("cdb"));
            } else if !self.files_read.contains(&path) && !used_otherwise.contains(&path) {
                self.warnings.insert(format!("{} is not read by this release", path.display()));
            }
        }
        self.compiled(&Path::new(layout::USERS).join("assign"), &Path::new(layout::USERS).join("cdb"));
        Ok(())
    }

    fn handover(&mut self, accounts: &Accounts) -> Result<()> {
        if Path::new(layout::HANDOVER_MARK).exists() {
            self.faults
                .insert("the queue is changing hands; run the interrupted `nextmail adopt` again".into());
        } else if nextmail_adopt::is_revertible() {
            self.advice.insert(
                "`nextmail adopt --commit` deletes qmail, and allows `domain add` and `user add`".into(),
            );
        }
        for path in nextmail_adopt::left_behind(accounts)? {
            self.faults.insert(format!(
                "{} is mail in qmail's queue, where nothing delivers it; `nextmail adopt` moves it or says why not",
                path.display()
            ));
        }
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
            self.broken
                .extend(nextmail_smtpd::parse_certificate(&file).err().map(|error| format!("{error:#}")));
            if is_public(&file.path) {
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
        if accounts.separated {
            self.expect(&set_id_program(), accounts.qmailq, 0o6711, 0o7777);
        }
        // Everyone must get through these, and nobody else may change them.
        let ordinary = programs::all().filter(|(name, _)| *name != programs::SET_ID);
        let programs = ordinary.map(|(name, _)| layout::in_bin(name));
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
        let (domains, postmaster) =
            (site.with_directory(|store| store.domains())?, routing.complete(&"postmaster".into()));
        if routing.route(&postmaster).is_remote()
            && !domains.iter().any(|domain| postmaster.domain_key() == domain.name)
        {
            self.warnings.insert(format!("control/envnoathost: mail for {postmaster} leaves this host"));
        }
        for domain in domains {
            self.expect(Path::new(DOMAIN_KEYS), site.accounts.qmailp, 0o700, 0o777);
            self.expect(Path::new(&domain.home), domain.owner, 0o700, 0o702);
            self.faults.extend(shadowing(&routing, &domain.name));
        }
        Ok(())
    }
}

/// `bin/qmail-queue`, or the program behind it if it is the site's wrapper.
fn set_id_program() -> PathBuf {
    let usual = layout::in_bin(programs::SET_ID);
    let named = Control::default().line("qmailqueue");
    if !disk::is_script(&usual) && !named.is_some_and(|named| is_same_file(named.to_string(), &usual)) {
        return usual;
    }
    let wrapper = fs::read(&usual).unwrap_or_default();
    let is_behind = |file: &fs::DirEntry| {
        let is_set_id = file.metadata().is_ok_and(|found| found.mode() & 0o6000 == 0o6000);
        is_set_id && file.path() != usual && wrapper.contains_str(file.file_name().as_encoded_bytes())
    };
    let behind = fs::read_dir(layout::BIN).into_iter().flatten().flatten().find(is_behind);
    behind.map_or(usual, |file| file.path())
}
