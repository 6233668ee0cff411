//! Finding the instructions for an address. RCPT and delivery both ask here, so they agree.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use bstr::{BString, ByteSlice};
use nextmail_ipc::directory::{Answer, Presence};
use nextmail_ipc::mailbox::{Mailbox, Target};
use nextmail_mail::{Address, Outcome, Quota, Verdict, fold_name};
use nextmail_maildir::Maildir;
use nextmail_system::disk;
use nix::errno::Errno;

use crate::as_path;
use crate::instructions::{self, Instruction};

const ACCOUNT_MAILDIR: &str = "./Maildir/";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Room for a list of several hundred thousand addresses.
const MOST_FILE_BYTES: u64 = 16 << 20;

pub struct Plan<'a> {
    pub(crate) target: &'a Target,
    text: BString,
    forwards_only: bool,
    /// The part of the extension that `default` stood for.
    pub(crate) default: Option<&'a [u8]>,
    /// The account in the directory that the address belongs to.
    account: Option<&'a (Target, Quota)>,
    obeys_maildirsize: bool,
    /// Whether the extension had no file of its own, and so may name a folder.
    files_by_extension: bool,
}

/// A file to try: the extension in its name, and how many dashes of the address come before `default`.
type Candidate = (BString, Option<usize>);

impl<'a> Plan<'a> {
    pub fn find(mailbox: &'a Mailbox) -> Result<Self, Outcome> {
        Self::find_with(mailbox, Err)
    }

    /// `if_sticky` is given the deferral for a home that is being edited, and may waive it.
    pub(crate) fn find_with(
        mailbox: &'a Mailbox,
        if_sticky: fn(Outcome) -> Result<(), Outcome>,
    ) -> Result<Self, Outcome> {
        let found = match mailbox {
            Mailbox::Qmail { target, default_delivery, obeys_maildirsize } => {
                check_home(target, if_sticky)?;
                let found =
                    Self::search(target, &target.dash, candidates(&target.extension), default_delivery)?;
                found
                    .or_else(|| target.dash.is_empty().then(|| Self::new(target, default_delivery)))
                    .map(|plan| Self { obeys_maildirsize: *obeys_maildirsize, ..plan })
            }
            Mailbox::Hosted { domain, account } => Self::find_hosted(domain, account.as_ref())?
                .map(|plan| Self { account: account.as_ref(), ..plan }),
        };
        found.ok_or_else(|| Outcome::failure("5.1.1", "There is no mailbox here by that name."))
    }

    /// The domain's own file for the address, then the account, then the domain's catch-all.
    fn find_hosted(
        domain: &'a Target,
        account: Option<&'a (Target, Quota)>,
    ) -> Result<Option<Self>, Outcome> {
        let usual = ACCOUNT_MAILDIR.as_bytes();
        check_home(domain, Err)?;
        let mut names = candidates(&domain.extension);
        if account.is_some() {
            names.pop();
        }
        // The domain has no Maildir, so an empty file of its own is passed over.
        let found = Self::search(domain, b"-", names, b"")?;
        let (None, Some((target, _))) = (&found, account) else { return Ok(found) };

        check_home(target, Err)?;
        let names = if target.dash.is_empty() { Vec::new() } else { candidates(&target.extension) };
        let plan = match Self::search(target, b"-", names, usual)? {
            Some(plan) => plan,
            None => {
                let own = Self::search(target, b"", vec![Candidate::default()], usual)?;
                Self {
                    files_by_extension: !target.extension.is_empty(),
                    ..own.unwrap_or(Self::new(target, usual))
                }
            }
        };
        Ok(Some(plan))
    }

    fn new(target: &'a Target, text: &[u8]) -> Self {
        Self {
            target,
            text: text.into(),
            forwards_only: false,
            default: None,
            account: None,
            obeys_maildirsize: true,
            files_by_extension: false,
        }
    }

    fn search(
        target: &'a Target,
        dash: &[u8],
        names: Vec<Candidate>,
        usual: &[u8],
    ) -> Result<Option<Self>, Outcome> {
        for (name, dashes) in names {
            let Some((text, mode)) = read(target, dash, &name)? else { continue };
            let default = match dashes {
                Some(dashes) => target.extension.splitn_str(dashes + 1, "-").last(),
                // qmail asks only how the name ends, as in `.qmail-nodefault`.
                None => target
                    .extension
                    .last_chunk::<7>()
                    .filter(|_| name.ends_with(b"default"))
                    .map(|end| &end[..]),
            };
            // An empty file means the default delivery, whatever its mode.
            let (text, forwards_only): (BString, _) =
                if text.is_empty() { (usual.into(), false) } else { (text.into(), mode & 0o100 != 0) };
            if !text.is_empty() {
                return Ok(Some(Self { text, forwards_only, default, ..Self::new(target, b"") }));
            }
        }
        Ok(None)
    }

    pub(crate) fn instructions(&self) -> impl Iterator<Item = Result<Instruction<'_>, Outcome>> {
        instructions::parse(&self.text, self.forwards_only)
    }

    pub(crate) fn path(&self, line: &[u8]) -> PathBuf {
        as_path(&self.target.home).join(as_path(line)).components().collect()
    }

    pub(crate) fn maildir(&self, line: &[u8]) -> io::Result<Maildir> {
        let maildir = Maildir::at(self.path(line));
        let Some((account, quota)) = self.account else {
            return Ok(if self.obeys_maildirsize { maildir } else { maildir.ignoring_quota() });
        };
        let own = as_path(&account.home).join(ACCOUNT_MAILDIR);
        if !maildir.path().starts_with(&own) {
            return Ok(maildir);
        }
        let maildir = maildir.with_quota(*quota);
        if self.files_by_extension && maildir.path() == own {
            return Ok(maildir.folder(&self.target.extension)?.unwrap_or(maildir));
        }
        Ok(maildir)
    }

    /// The sender of forwards: a list's `-owner` address takes its bounces.
    pub(crate) fn new_sender(&self, sender: &Address) -> Result<Address, Outcome> {
        let Target { dash, extension, local, host, .. } = self.target;
        let has_file = |suffix: &str| match file_path(
            self.target,
            dash,
            &[&safe(extension), suffix.as_bytes()].concat(),
        ) {
            Some(path) => absent_as_none(path.metadata()).map(|found| found.is_some()),
            None => Ok(false),
        };
        if sender.is_null() || sender.is_double_bounce() || !has_file("-owner")? {
            return Ok(sender.clone());
        }
        let parts: &[&[u8]] = match has_file("-owner-default")? {
            true => &[local, b"-owner-@", host, b"-@[]"],
            false => &[local, b"-owner@", host],
        };
        Ok(Address::new(parts.concat()))
    }

    /// What RCPT should say of an address. Only a sure failure refuses it.
    pub fn presence(mailbox: &Mailbox) -> Answer<Presence> {
        let plan = match Plan::find(mailbox) {
            Ok(plan) => plan,
            Err(outcome) if outcome.verdict == Verdict::Failure => return Ok(Presence::Unknown),
            Err(outcome) => return Err(outcome.text.trim_ascii_end().as_bstr().to_string()),
        };
        let mut least = None;
        for instruction in plan.instructions() {
            match instruction {
                Ok(Instruction::Maildir(line)) => {
                    // Taken now, the mail would wait for a week and then bounce, perhaps to a forged sender.
                    let room = plan
                        .maildir(line)
                        .and_then(|maildir| maildir.path().metadata().and_then(|_| maildir.room()));
                    let room =
                        room.map_err(|error| format!("cannot use {}: {error}", plan.path(line).display()))?;
                    least = least.into_iter().chain(room).min();
                }
                Ok(Instruction::Forward(_)) => {}
                // A program may end the delivery, or make the Maildir, before that is reached.
                _ => break,
            }
        }
        Ok(Presence::Exists { room: least })
    }
}

fn check_home(target: &Target, if_sticky: fn(Outcome) -> Result<(), Outcome>) -> Result<(), Outcome> {
    let home = &target.home;
    let entered = as_path(home).join(".").metadata();
    match entered
        .map_err(|error| Outcome::deferral("4.3.0", format_args!("Cannot enter {home}: {error}.")))?
        .mode()
    {
        mode if mode & 0o002 != 0 => {
            Err(Outcome::deferral("4.7.0", "The home directory is writable by everyone."))
        }
        mode if mode & 0o1000 != 0 => {
            if_sticky(Outcome::deferral("4.2.1", "The home directory is sticky: .qmail is being edited."))
        }
        _ => Ok(()),
    }
}

/// Dots become colons, so that no extension can say `..`.
fn safe(extension: &[u8]) -> Vec<u8> {
    fold_name(extension).replace(".", ":")
}

/// For `a-b`: `a-b`, `a-default`, `default`.
fn candidates(extension: &[u8]) -> Vec<Candidate> {
    let name = safe(extension);
    let dashes: Vec<usize> = name.find_iter("-").collect();
    let cuts = (0..=dashes.len())
        .rev()
        .map(|count| (count.checked_sub(1).map_or(0, |last| dashes[last] + 1), count));
    let defaults = cuts.map(|(cut, count)| ([&name[..cut], b"default"].concat().into(), Some(count)));
    let is_default = name == b"default" || name.ends_with(b"-default");
    let mut names: Vec<Candidate> = defaults.collect();
    if !is_default {
        names.insert(0, (name.into(), None));
    }
    names
}

/// `None` for a name with a slash: through a link, it could reach a file outside the home.
/// The dash is the admin's, and has one after `qmail-pw2u -/`.
fn file_path(target: &Target, dash: &[u8], name: &[u8]) -> Option<PathBuf> {
    let file = [b".qmail", dash, name].concat();
    (!name.contains(&b'/')).then(|| as_path(&target.home).join(as_path(&file)))
}

/// The content and mode of a `.qmail` file.
fn read(target: &Target, dash: &[u8], name: &[u8]) -> Result<Option<(Vec<u8>, u32)>, Outcome> {
    let Some(path) = file_path(target, dash, name) else { return Ok(None) };
    let Some(file) = absent_as_none(disk::open_without_waiting(&path))? else { return Ok(None) };
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Ok(None);
    }
    if metadata.mode() & 0o002 != 0 {
        return Err(Outcome::deferral("4.7.0", "The .qmail file is writable by everyone."));
    }
    if metadata.len() > MOST_FILE_BYTES {
        return Err(unreadable(format_args!("it is over the limit of {MOST_FILE_BYTES} bytes")));
    }
    let mut text = Vec::new();
    file.take(MOST_FILE_BYTES).read_to_end(&mut text).map_err(unreadable)?;
    if text.contains(&0) {
        return Err(unreadable("it holds NUL bytes, as UTF-16 does; save it as UTF-8"));
    }
    if text.starts_with(BYTE_ORDER_MARK) {
        text.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(Some((text, metadata.mode())))
}

fn absent_as_none<T>(result: io::Result<T>) -> Result<Option<T>, Outcome> {
    result.map(Some).or_else(|error| match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
        Errno::ENOENT | Errno::ENOTDIR | Errno::ENAMETOOLONG | Errno::ENXIO => Ok(None),
        _ => Err(unreadable(error)),
    })
}

fn unreadable(cause: impl std::fmt::Display) -> Outcome {
    Outcome::deferral("4.3.0", format_args!("Cannot read the .qmail file: {cause}."))
}
