//! What adoption adds to a site, worked out before anything changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nextmail_control::{Accounts, layout};
use nextmail_install::{directories, make_directory, make_store};
use nextmail_system::disk;
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use crate::programs::{self, Program};
use crate::services::{Kind, Service};
use crate::{files, patches};

/// The programs that qmail itself ships as scripts.
const STOCK_SCRIPTS: [&str; 3] = ["datemail", "mailsubj", "qmail-qstat"];

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub(crate) programs: Vec<Program>,
    directories: Vec<PathBuf>,
    /// Control files that were absent, each with its content.
    ids: Option<String>,
    policies: Vec<(String, String)>,
}

impl Plan {
    pub(crate) fn make(accounts: &Accounts, services: &[Service]) -> Result<Self> {
        check_layout()?;
        patches::refuse_dormant_files()?;
        let programs = programs::survey()?;
        let mut policies = vec![("databytes".to_owned(), "0\n".to_owned()), ("maxrcpt".into(), "0\n".into())];
        if !patches::has_patterns() {
            policies.push(("badpatterns".into(), "0\n".into()));
        }
        if !patches::has_quotas() {
            policies.push(("maildirquota".into(), "0\n".into()));
        }
        if patches::offers_auth_unasked() {
            policies.push(("smtpauth".into(), "1\n".into()));
        }
        let qmqp = services.iter().filter(|service| service.kind == Kind::Qmqp).find_map(Service::rules);
        policies.extend(qmqp.map(|rules| ("tcprules".into(), format!("qmqp {}\n", rules.display()))));
        for Program { name, .. } in programs.iter().filter(|program| program.name != program.place) {
            policies.push((
                name.replace('-', ""),
                format!("{}\n", std::path::absolute(layout::in_bin(name))?.display()),
            ));
        }
        policies.retain(|(name, _)| !files::is_present(layout::in_control(name)));

        let mut wanted: Vec<_> = directories(accounts).into_iter().map(|(path, ..)| path).collect();
        for path in &wanted {
            ensure!(path.is_dir() || !files::is_present(path), "{} is not a directory", path.display());
        }
        // An earlier revert leaves the queue's own behind if it could not return a message.
        wanted.retain(|path| !path.is_dir() || path.parent() == Some(Path::new(layout::QUEUE)));
        let ids = (!files::is_present(layout::in_control(Accounts::FILE))).then(|| accounts.to_file());
        Ok(Self { programs, directories: wanted, ids, policies })
    }

    pub(crate) fn steps(&self) -> Vec<String> {
        let replaced = self.programs.iter().filter(|program| program.replaces).count();
        let mut steps = vec![format!(
            "replace {replaced} programs in bin/, keeping qmail's in {}, and add {}",
            programs::KEPT,
            self.programs.len() - replaced
        )];
        for Program { name, place, .. } in
            self.programs.iter().filter(|program| program.name != program.place)
        {
            steps.push(format!("keep the wrapper bin/{name}, and replace bin/{place} behind it"));
        }
        let made: Vec<_> = self.directories.iter().map(|path| format!("{}/", path.display())).collect();
        steps.push(format!("make {}", made.join(" ")));
        if let Some(ids) = &self.ids {
            steps.push(format!("write control/ids: {}", ids.lines().skip(1).collect::<Vec<_>>().join(" ")));
        }
        let policy = |(name, text): &(String, String)| format!("write control/{name}: {}", text.trim_end());
        steps.into_iter().chain(self.policies.iter().map(policy)).collect()
    }

    /// What is peculiar to this site, and will behave differently.
    pub(crate) fn oddities(&self, accounts: &Accounts) -> Vec<String> {
        let mut found = Vec::new();
        for Program { place, .. } in self.programs.iter().filter(|program| program.replaces) {
            let path = layout::in_bin(place);
            let target = path.canonicalize().unwrap_or_default();
            if target.parent().is_some_and(|parent| !files::is_same_file(parent, layout::BIN)) {
                let target = target.display();
                found.push(format!(
                    "Whatever runs {target} by that path gets qmail's: only the link bin/{place} changes."
                ));
            } else if !STOCK_SCRIPTS.contains(&place.as_str()) && disk::is_script(&path) {
                found.push(format!("bin/{place} is a script of this site's, and will no longer run."));
            }
        }
        if let Ok(Some(alias)) = User::from_uid(Uid::from_raw(accounts.alias.uid))
            && alias.dir.is_dir()
            && !files::is_same_file(&alias.dir, layout::ALIAS)
        {
            found.push(format!("Aliases will be read from alias/, not from {}.", alias.dir.display()));
        }
        found
    }

    /// Makes all that the running qmail takes no notice of.
    pub(crate) fn prepare(&self, accounts: &Accounts) -> Result<()> {
        for (path, owner, mode) in directories(accounts) {
            if self.directories.contains(&path) {
                make_directory(&path, owner, mode)?;
            }
        }
        if let Some(ids) = &self.ids {
            files::write(&layout::in_control(Accounts::FILE), ids.as_bytes(), 0o644)?;
        }
        make_store(accounts)?;
        programs::stage(&self.programs, accounts)
    }

    /// Left until the programs change, since a patched qmail may read a limit of 0 differently.
    pub(crate) fn write_policies(&self) -> Result<()> {
        let mut absent =
            self.policies.iter().filter(|(name, _)| !files::is_present(layout::in_control(name)));
        absent.try_for_each(|(name, text)| files::write(&layout::in_control(name), text.as_bytes(), 0o644))
    }

    pub(crate) fn remove_policies(&self) -> Result<()> {
        self.policies.iter().try_for_each(|(name, text)| remove_unless_edited(name, text))
    }

    /// A directory that holds anything of value stays.
    pub(crate) fn remove_additions(&self) -> Result<()> {
        self.ids.iter().try_for_each(|ids| remove_unless_edited(Accounts::FILE, ids))?;
        for path in self.directories.iter().rev() {
            if [layout::RUN, layout::DIRECTORY, "queue/tmp"].iter().any(|scratch| path == Path::new(scratch))
            {
                files::remove_tree(path)?;
            } else {
                let _ = fs::remove_dir(path);
            }
        }
        Ok(())
    }
}

fn remove_unless_edited(name: &str, written: &str) -> Result<()> {
    let path = layout::in_control(name);
    files::remove_drafts(&path)?;
    match fs::read(&path) {
        Ok(found) if found == written.as_bytes() => return files::remove([path]),
        Ok(_) => println!("control/{name} has been edited since adoption, so it stays."),
        Err(_) => {}
    }
    Ok(())
}

/// Our `qmail-queue` is set-id, so it must be sure of its root before it writes the queue.
fn check_layout() -> Result<()> {
    ensure!(layout::in_bin("qmail-start").exists(), "bin/qmail-start is missing, so this is no qmail site");
    for path in [".", layout::BIN] {
        let found = fs::metadata(path)?;
        let path = fs::canonicalize(path)?;
        ensure!(
            found.uid() == 0 && found.mode() & 0o022 == 0,
            "{} must be writable by root alone",
            path.display()
        );
    }
    ensure!(
        !Path::new(layout::BIN).is_symlink() || files::is_same_file(".", layout::DEFAULT_ROOT),
        "bin/ is a link, so its programs would look for their site in {0}; make {0} a link to this one",
        layout::DEFAULT_ROOT
    );
    Ok(())
}
