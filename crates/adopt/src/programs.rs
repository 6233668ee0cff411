//! Exchanging the programs in `bin/`. Each changes by one rename, so a caller always finds one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use nextmail_control::{Accounts, layout, programs};
use nextmail_install::{built_program, copy_program, make_directory};
use nextmail_system::{Ids, disk};
use serde::{Deserialize, Serialize};

use crate::files::{self, Identity};

/// Inside `bin/`, to be on its file system. Only root may enter, since one program in each is set-id.
pub const KEPT: &str = "bin/.qmail-programs";
const STAGED: &str = "bin/.nextmail-programs";

/// The programs that sites wrap, each with words that only the real one holds.
const WRAPPED: [(&str, &str); 2] =
    [("qmail-queue", "Received: (qmail "), ("qmail-remote", "control/smtproutes")];

/// With these in place, qmail can deliver.
const DELIVERY: [&str; 5] = ["qmail-clean", "qmail-lspawn", "qmail-rspawn", "qmail-send", "qmail-start"];

/// Names that qmail has no use for: a file by one of them belongs to someone else.
#[rustfmt::skip]
const NEW_NAMES: [&str; 12] = [
    "directoryd", "local-deliver", "nextmail", "queue-manager", "queue-runner", "queue-submit",
    "remote-runner", "remote-send", "runner", "smtpd", "smtpd-session", "supervisor",
];

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    /// The name that it gets in `bin/`, which differs where a wrapper has its own.
    pub place: String,
    pub replaces: bool,
}

/// In the order of installing: what others need comes first, and then what could start a delivery.
pub fn survey() -> Result<Vec<Program>> {
    let mut found = Vec::new();
    for name in programs::all().map(|(name, _)| name).chain(programs::LINKS.map(|(name, _)| name)) {
        let place = place_of(name)?;
        let replaces = files::is_present(layout::in_bin(&place));
        ensure!(
            !replaces || !NEW_NAMES.contains(&name),
            "bin/{name} is not qmail's, and NextMail needs that name; move it out of bin/"
        );
        ensure!(!layout::in_bin(&place).is_dir(), "bin/{place} is a directory, and NextMail needs that name");
        found.push(Program { name: name.into(), place, replaces });
    }
    for (name, _) in programs::all() {
        let built = built_program(name)?;
        ensure!(built.is_file(), "{} is missing; run the nextmail that is beside it", built.display());
    }
    found.sort_by_key(|program| {
        (
            !NEW_NAMES.contains(&program.name.as_str()),
            program.name != "qmail-start",
            program.name != programs::SET_ID,
        )
    });
    Ok(found)
}

pub fn holds(program: &Path, words: &str) -> bool {
    program.is_file() && fs::read(program).is_ok_and(|bytes| bytes.contains_str(words))
}

fn place_of(name: &str) -> Result<String> {
    let Some((_, words)) = WRAPPED.iter().find(|(wrapped, _)| *wrapped == name) else {
        return Ok(name.into());
    };
    let Ok(wrapper) = fs::read(layout::in_bin(name)) else { return Ok(name.into()) };
    let is_named = |path: &PathBuf| {
        let other = files::name_of(path);
        let goes_on = |at: usize| {
            wrapper.get(at).is_some_and(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte))
        };
        other != name && wrapper.find_iter(other).any(|at| !goes_on(at + other.len()))
    };
    let is_candidate = |path: &PathBuf| {
        let is_other = !files::is_same_file(path, layout::in_bin(name)) && !path.ends_with("qmail-showctl");
        is_other && is_named(path) && holds(path, words)
    };
    let is_script = wrapper.starts_with(b"#!");
    if !is_script && wrapper.contains_str(words) {
        return Ok(name.into());
    }
    match &files::listing(layout::BIN).into_iter().filter(is_candidate).collect::<Vec<_>>()[..] {
        [original] => Ok(files::name_of(original).into()),
        [] if wrapper.contains_str(words) => Ok(name.into()),
        _ => bail!(
            "bin/{name} is not qmail's own, and it does not name exactly one original in bin/; \
             put qmail's back, and name the wrapper in {}",
            name.replace('-', "").to_uppercase()
        ),
    }
}

/// Copies NextMail's programs to where a rename can install them.
pub fn stage(all: &[Program], accounts: &Accounts) -> Result<()> {
    discard()?;
    [KEPT, STAGED].iter().try_for_each(|path| make_directory(Path::new(path), Ids::current(), 0o700))?;
    for Program { name, place, .. } in all {
        let staged = Path::new(STAGED).join(place);
        if let Some((_, mode)) = programs::all().find(|(found, _)| found == name) {
            copy_program(name, mode, &staged, accounts)?;
        } else if let Some((_, target)) = programs::LINKS.iter().find(|(found, _)| found == name) {
            symlink(target, staged)?;
        }
    }
    Ok(disk::sync_directory(Path::new(STAGED))?)
}

pub fn install(all: &[Program]) -> Result<()> {
    let waiting: Vec<_> =
        all.iter().filter(|program| files::is_present(Path::new(STAGED).join(&program.place))).collect();
    for Program { place, .. } in waiting.iter().filter(|program| program.replaces) {
        link(place, KEPT)?;
    }
    disk::sync_directory(Path::new(KEPT))?;
    for Program { place, .. } in waiting {
        fs::rename(Path::new(STAGED).join(place), layout::in_bin(place))
            .with_context(|| format!("cannot replace bin/{place}"))?;
    }
    sync()
}

/// Puts back the programs that take mail in. Ours keep a name, by which their processes are known.
pub fn restore_intake(all: &[Program]) -> Result<()> {
    let intake = || all.iter().filter(|program| !DELIVERY.contains(&program.name.as_str()));
    for Program { place, .. } in
        intake().filter(|program| files::is_present(Path::new(KEPT).join(&program.place)))
    {
        link(place, STAGED)?;
    }
    restore(intake())
}

pub fn restore_rest(all: &[Program]) -> Result<()> {
    restore(all.iter().rev())?;
    let added = all.iter().filter(|program| !program.replaces && program.name != "nextmail");
    files::remove(added.map(|program| layout::in_bin(&program.place)))?;
    discard()
}

fn restore<'a>(programs: impl Iterator<Item = &'a Program>) -> Result<()> {
    for Program { place, .. } in programs {
        files::if_present(fs::rename(Path::new(KEPT).join(place), layout::in_bin(place)))
            .with_context(|| format!("cannot restore bin/{place}"))?;
    }
    sync()
}

fn link(place: &str, directory: &str) -> Result<()> {
    let second = Path::new(directory).join(place);
    if !files::is_present(&second) {
        fs::hard_link(layout::in_bin(place), second).with_context(|| format!("cannot keep bin/{place}"))?;
    }
    Ok(())
}

fn sync() -> Result<()> {
    for directory in [layout::BIN, KEPT, STAGED] {
        files::if_present(disk::sync_directory(Path::new(directory)))?;
    }
    Ok(())
}

/// Deletes whichever set of programs is not in use.
pub fn discard() -> Result<()> {
    [KEPT, STAGED].iter().try_for_each(|path| files::remove_tree(Path::new(path)))?;
    sync()
}

fn queue_place(all: &[Program]) -> Option<&str> {
    all.iter().find(|program| program.name == programs::SET_ID).map(|program| program.place.as_str())
}

/// qmail's own `qmail-queue`, once it is replaced.
pub fn kept_queue_program(all: &[Program]) -> Option<Identity> {
    let kept = Path::new(KEPT).join(queue_place(all)?);
    // A link was written for its place in `bin/`.
    files::identity(kept.read_link().map_or(kept, layout::in_bin))
}

/// Our `qmail-queue`, once qmail's is back.
pub fn retired_queue_program(all: &[Program]) -> Option<Identity> {
    files::identity(Path::new(STAGED).join(queue_place(all)?))
}
