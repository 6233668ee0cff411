//! Running processes, as Linux shows them in `/proc`. One that has gone reads as empty.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use bstr::ByteSlice;
use nix::fcntl::OFlag;

use crate::files::{self, Identity};

#[derive(Clone, Copy, PartialEq)]
pub struct Process(pub i32);

pub fn all() -> impl Iterator<Item = Process> {
    files::listing("/proc").into_iter().filter_map(|path| files::name_of(&path).parse().ok().map(Process))
}

pub fn running(program: Option<Identity>) -> Vec<Process> {
    all().filter(|process| program.is_some() && process.program() == program).collect()
}

/// Waits for as long as `look` names something. It has no limit, because giving up would leave the
/// site stopped; the admin is told what to end.
pub fn wait_for(mut look: impl FnMut() -> Result<Option<String>>) -> Result<()> {
    let mut next_word = Instant::now() + Duration::from_secs(2);
    while let Some(what) = look()? {
        if Instant::now() >= next_word {
            println!("Waiting for {what}.");
            next_word += Duration::from_secs(30);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

pub fn numbers(processes: &[Process]) -> String {
    processes.iter().map(|process| process.0.to_string()).collect::<Vec<_>>().join(", ")
}

impl Process {
    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub fn program(self) -> Option<Identity> {
        files::identity(self.path("exe"))
    }

    pub fn works_in(self, directory: &str) -> bool {
        files::is_same_file(self.path("cwd"), directory)
    }

    pub fn text(self, name: &str) -> String {
        fs::read(self.path(name)).unwrap_or_default().trim_ascii().to_str_lossy().into()
    }

    pub fn name(self) -> String {
        self.text("comm")
    }

    fn status(self, field: &str) -> Option<u32> {
        let status = self.text("status");
        status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()
    }

    /// Anyone can choose a process's name, directory and arguments, so only this says whose word they are.
    /// A set-id program has none, since its caller chose those.
    pub fn uid(self) -> Option<u32> {
        let is_set_id = self.path("exe").metadata().is_ok_and(|program| program.mode() & 0o4000 != 0);
        self.status("Uid:").filter(|_| !is_set_id)
    }

    pub fn is_roots(self) -> bool {
        self.uid() == Some(0)
    }

    /// The file that it has open for writing as `descriptor`, if that has a name.
    pub fn output(self, descriptor: u32) -> Option<PathBuf> {
        let link = self.path(&format!("fd/{descriptor}"));
        let file = link.read_link().ok()?;
        let about = self.text(&format!("fdinfo/{descriptor}"));
        let flags = about.lines().find_map(|line| line.strip_prefix("flags:"))?;
        let flags = OFlag::from_bits_retain(i32::from_str_radix(flags.trim(), 8).ok()?);
        let is_writing = flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR);
        (is_writing && file.is_absolute() && files::is_same_file(&file, link)).then_some(file)
    }

    pub fn parent(self) -> Option<Self> {
        self.status("PPid:").filter(|&pid| pid > 0).map(|pid| Self(pid.cast_signed()))
    }

    pub fn children(self) -> Vec<Self> {
        all().filter(|process| process.parent() == Some(self)).collect()
    }

    fn strings(self, name: &str) -> Vec<Vec<u8>> {
        let bytes = fs::read(self.path(name)).unwrap_or_default();
        let ended = bytes.split_inclusive(|&byte| byte == 0);
        ended.map(|string| string.strip_suffix(b"\0").unwrap_or(string).into()).collect()
    }

    pub fn arguments(self) -> Vec<OsString> {
        self.strings("cmdline").into_iter().map(OsString::from_vec).collect()
    }

    pub fn environment(self) -> Vec<(OsString, OsString)> {
        let pair = |string: &Vec<u8>| {
            let (name, value) = string.split_once_str("=")?;
            Some((OsString::from_vec(name.into()), OsString::from_vec(value.into())))
        };
        self.strings("environ").iter().filter_map(pair).collect()
    }

    pub fn variable(self, name: &str) -> Option<OsString> {
        self.environment().into_iter().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    /// The file that this process would run for `word`, in its own view of the file system.
    pub fn resolve(self, word: &Path) -> Option<Identity> {
        let seen = |path: &Path| match path.strip_prefix("/") {
            Ok(below) => files::identity(self.path("root").join(below)),
            Err(_) => files::identity(self.path("cwd").join(path)),
        };
        if word.components().count() > 1 {
            return seen(word);
        }
        std::env::split_paths(&self.variable("PATH")?).find_map(|directory| seen(&directory.join(word)))
    }

    /// The service directory, if this is root's `supervise` of daemontools or `runsv` of runit.
    pub fn supervised_directory(self) -> Option<PathBuf> {
        let directory = fs::read_link(self.path("cwd")).ok()?;
        let is_supervisor = ["supervise", "runsv"].contains(&self.name().as_str()) && self.is_roots();
        (is_supervisor && files::is_same_file(&directory, self.path("cwd"))).then_some(directory)
    }
}
