//! Where qmail's queue keeps the parts of a message.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nextmail_control::layout::QUEUE;
use nextmail_queue::Channel;
use nextmail_system::disk;

use crate::files;
use crate::sender::SEND_MUTEX;

const PARTS: [&str; 9] = ["todo", "intd", "info", "local", "remote", "bounce", "mess", "pid", "lock"];

pub struct OldQueue {
    split: u64,
    /// Whether `todo` and `intd` are split too, as a common patch has them.
    has_big_todo: bool,
    /// The directories of recipients. A patch adds `suppl0` and so on, for remote mail.
    pub channels: Vec<(String, Channel)>,
}

fn part(name: &str) -> PathBuf {
    Path::new(QUEUE).join(name)
}

fn supplements() -> impl Iterator<Item = String> {
    let is_one = |name: &String| name.strip_prefix("suppl").is_some_and(|rest| rest.parse::<u32>().is_ok());
    files::listing(QUEUE).into_iter().map(|path| files::name_of(&path).to_owned()).filter(is_one)
}

/// Each message's id, with its file in `todo` or `info`; or, if that is lost, with its waiting recipients.
pub fn accepted() -> Result<BTreeMap<u64, PathBuf>> {
    let mut found = numbered_files(["todo", "info"].map(String::from))?;
    for channel in Channel::ALL.map(|channel| channel.name().to_owned()).into_iter().chain(supplements()) {
        for (id, path) in numbered_files([channel])? {
            if !found.contains_key(&id) && may_have_waiting(&path) {
                found.insert(id, path);
            }
        }
    }
    Ok(found)
}

fn may_have_waiting(recipients: &Path) -> bool {
    let mut is_finished = false;
    let read = super::import::read_part(recipients, |file, _| {
        is_finished = !file.is_empty() && super::records::parse(file, "D").is_ok();
        Ok(())
    });
    read.unwrap_or(true) && !is_finished
}

fn numbered_files<const N: usize>(parts: [String; N]) -> Result<BTreeMap<u64, PathBuf>> {
    let mut found = BTreeMap::new();
    let mut directories = Vec::from(parts.map(|name| (part(&name), true)));
    while let Some((directory, is_top)) = directories.pop() {
        let entries = files::if_present(fs::read_dir(&directory));
        for entry in
            entries.with_context(|| format!("cannot list {}", directory.display()))?.into_iter().flatten()
        {
            let path = entry?.path();
            if is_top && path.is_dir() {
                directories.push((path, false));
            } else if let Ok(id) = files::name_of(&path).parse() {
                found.insert(id, path);
            }
        }
    }
    Ok(found)
}

impl OldQueue {
    pub fn open() -> Result<Self> {
        let split = (0..).take_while(|number| part("mess").join(number.to_string()).is_dir()).count() as u64;
        ensure!(split > 0, "queue/mess/0 is missing, so there is no qmail queue here");
        for path in PARTS.map(part).into_iter().chain([SEND_MUTEX.into()]) {
            ensure!(path.exists(), "{} is missing; mend qmail's queue first", path.display());
        }
        let stock = Channel::ALL.map(|channel| (channel.name().to_owned(), channel));
        let channels = stock.into_iter().chain(supplements().map(|name| (name, Channel::Remote))).collect();
        Ok(Self { split, has_big_todo: part("todo/0").is_dir(), channels })
    }

    pub fn path(&self, name: &str, id: u64) -> PathBuf {
        let flat = part(name).join(id.to_string());
        match name {
            "bounce" => flat,
            // A queue that was converted may still have files from before. Low ids name directories.
            "todo" | "intd" if !self.has_big_todo || flat.is_file() => flat,
            _ => part(name).join((id % self.split).to_string()).join(id.to_string()),
        }
    }

    pub fn scratch(name: &str) -> PathBuf {
        part("pid").join(name)
    }

    pub fn delete() -> Result<()> {
        for name in PARTS.map(String::from).into_iter().chain(supplements()) {
            files::remove_tree(&part(&name))?;
        }
        Ok(disk::sync_directory(Path::new(QUEUE))?)
    }
}
