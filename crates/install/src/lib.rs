//! What `init` and `adopt` both put in a root, which is the working directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use include_dir::{Dir, include_dir};
use nextmail_control::{Accounts, layout, programs};
use nextmail_directory::Store;
use nextmail_queue::Queue;
use nextmail_system::{Ids, disk};
use nix::fcntl::OFlag;
use nix::unistd::User;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const DOMAIN_KEYS: &str = "control/domainkeys";

/// Above `useradd`'s users and subordinate IDs, and above systemd's containers.
pub const FIRST_ID: u32 = 1_900_000_000;

pub fn system_account(name: &str) -> Result<Option<Ids>> {
    Ok(User::from_name(name)?.map(|user| Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw() }))
}

/// Takes numbers from `first_id` up for the accounts that `known` does not know.
pub fn choose_accounts(first_id: u32, known: impl Fn(&str) -> Result<Option<Ids>>) -> Result<Accounts> {
    let mut ids = Accounts::NAMES.map(|_| Ids::current());
    for ((ids, name), number) in ids.iter_mut().zip(Accounts::NAMES).zip(first_id..) {
        *ids = known(name)?.unwrap_or(Ids { uid: number, gid: number });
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

/// Every directory with its owner and mode, each after its parent.
pub fn directories(accounts: &Accounts) -> Vec<(PathBuf, Ids, u32)> {
    let open = [layout::BIN, layout::CONTROL, layout::DOMAINS, layout::RUN, layout::USERS];
    let private = [
        (layout::DIRECTORY, accounts.qmailp),
        (DOMAIN_KEYS, accounts.qmailp),
        (layout::ALIAS, accounts.alias),
    ];
    (open.map(|path| (path.into(), Ids::current(), 0o755)).into_iter())
        .chain(private.map(|(path, owner)| (path.into(), owner, 0o700)))
        .chain(Queue::at(layout::QUEUE).directories(accounts.qmailq, accounts.qmails))
        .collect()
}

/// The directory of domains and accounts, empty. One that is there stays.
pub fn make_store(accounts: &Accounts) -> Result<()> {
    as_user(accounts.qmailp, || Store::create().map(drop))
}

/// Copies a program that was built beside the running one.
pub fn copy_program(name: &str, mode: u32, copy: &Path, accounts: &Accounts) -> Result<()> {
    let source = built_program(name)?;
    fs::copy(&source, copy).with_context(|| format!("cannot copy {}", source.display()))?;
    set_owner(copy, if name == programs::SET_ID { accounts.qmailq } else { Ids::current() }, mode)
}

/// Writes the man pages to `man/`, in place of any of the same name.
pub fn write_manual() -> Result<()> {
    static PAGES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../man");
    for page in PAGES.files() {
        let section =
            Path::new("man").join(format!("man{}", page.path().extension().unwrap_or_default().display()));
        for directory in [Path::new("man"), &section].into_iter().filter(|directory| !directory.exists()) {
            make_directory(directory, Ids::current(), 0o755)?;
        }
        let path = section.join(page.path());
        disk::replace(&path, page.contents(), 0o644)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

pub fn built_program(name: &str) -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub fn make_directory(path: &Path, owner: Ids, mode: u32) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        made => made.with_context(|| format!("cannot make {}", path.display()))?,
    }
    set_owner(path, owner, mode)?;
    Ok(disk::sync_directory(&path.join(".."))?)
}

/// It follows no link, since the queue's owner could plant one.
pub fn set_owner(path: &Path, owner: Ids, mode: u32) -> Result<()> {
    let set = || {
        let file = open_without_following(path)?;
        fchown(&file, Some(owner.uid), Some(owner.gid))?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        file.sync_all()
    };
    set().with_context(|| format!("cannot give {} to {owner}", path.display()))
}

pub fn open_without_following(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path)
}

/// Does `work` in a child process that is `user`.
pub fn as_user<T: Serialize + DeserializeOwned>(user: Ids, work: impl FnOnce() -> Result<T>) -> Result<T> {
    may_become(user)?;
    user.run(|| work().map_err(|error| format!("{error:#}")))?.map_err(|error| anyhow!(error))
}

pub fn may_become(user: Ids) -> Result<()> {
    let caller = Ids::current();
    ensure!(caller.is_root() || caller.uid == user.uid, "this needs root, or UID {}", user.uid);
    Ok(())
}
