//! Reading control files as their authors meant them, and naming what is wrong with them.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use bstr::{BStr, BString, ByteSlice};
use nextmail_mail::domain;
use nextmail_system::log;
use nextmail_system::watch::Stamp;

use crate::{last_good, layout};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// Signs that a line holds an address, a list or a quotation instead of one name.
pub(crate) const NOT_IN_DOMAINS: [char; 10] = [' ', '\t', ',', ';', '@', '"', '\'', '<', '>', '/'];

/// What one program takes from the control files.
pub trait Settings: Sized {
    /// Faults are noted in `control`; what is read from a faulty file is not used.
    fn read(control: &mut Control) -> Self;

    fn load() -> Result<Self, Faults> {
        Control::default().load()
    }
}

pub struct Control {
    directory: PathBuf,
    faults: Vec<Fault>,
    stamps: Vec<(PathBuf, Stamp)>,
    numbers: HashMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fault {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// A program does not start.
    Fatal,
    /// Only this line is lost, as in qmail.
    LineIgnored,
    LastGoodValue,
}

/// Why an entry of a list cannot be used.
pub enum BadEntry {
    SpoilsFile(String),
    /// qmail passes over such a line, so a working site may have one.
    Ignored(String),
}

impl From<String> for BadEntry {
    fn from(cause: String) -> Self {
        Self::SpoilsFile(cause)
    }
}

#[derive(Debug)]
pub struct Faults(pub Vec<Fault>);

impl Default for Control {
    fn default() -> Self {
        Self::at(Path::new(layout::CONTROL))
    }
}

impl Control {
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into(), faults: Vec::new(), stamps: Vec::new(), numbers: HashMap::new() }
    }

    /// Reads settings for a program that is starting. A broken file with no last good value prevents that.
    pub fn load<T: Settings>(&mut self) -> Result<T, Faults> {
        self.stamps.clear();
        let settings = T::read(self);
        self.finish().map(|()| settings)
    }

    /// Fails if any file that has been read is broken, and logs the lines that were ignored.
    pub fn finish(&mut self) -> Result<(), Faults> {
        let (ignored, fatal): (Vec<_>, Vec<_>) =
            self.faults.drain(..).partition(|fault| fault.effect != Effect::Fatal);
        ignored.iter().for_each(log::warning);
        if fatal.is_empty() { Ok(()) } else { Err(Faults(fatal)) }
    }

    /// Reads settings, with the last good content in place of each broken file.
    pub fn examine<T: Settings>(&mut self) -> (T, Vec<Fault>) {
        self.stamps.clear();
        (T::read(self), std::mem::take(&mut self.faults))
    }

    /// The installation that these files are in.
    pub fn root(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    /// The files that the last reading looked for.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.stamps.iter().map(|(path, _)| path.as_path())
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.stamps.iter().any(|(path, stamp)| Stamp::of(path) != *stamp)
    }

    /// The path of a file that the caller reads itself. A change to it counts as a change of settings.
    pub fn path(&mut self, name: &str) -> PathBuf {
        let path = self.directory.join(name);
        self.stamps.push((path.clone(), Stamp::of(&path)));
        path
    }

    pub fn complain(&mut self, name: &str, cause: impl Into<String>) {
        let file = self.directory.join(name);
        self.faults.push(Fault { file, line: None, cause: cause.into(), effect: Effect::Fatal });
    }

    /// Every entry of a list, or `None` if the file is absent.
    pub fn list<T>(&mut self, name: &str, parse: impl Fn(&BStr) -> Result<T, BadEntry>) -> Option<Vec<T>> {
        let (good, ignored) = self.parse(name, |content| {
            let (mut good, mut ignored) = (Vec::new(), Vec::new());
            for (line, entry) in entries(content) {
                match parse(entry) {
                    Ok(value) => good.push(value),
                    Err(BadEntry::Ignored(cause)) => ignored.push((line, cause)),
                    Err(BadEntry::SpoilsFile(cause)) => return Err((line, cause)),
                }
            }
            Ok((good, ignored))
        })?;
        for (line, cause) in ignored {
            self.faults.push(Fault {
                file: self.directory.join(name),
                line: Some(line),
                cause,
                effect: Effect::LineIgnored,
            });
        }
        Some(good)
    }

    /// The first entry of a one-value file. An empty file holds the empty value.
    pub fn value<T>(&mut self, name: &str, parse: impl Fn(&BStr) -> Result<T, String>) -> Option<T> {
        self.parse(name, |content| {
            let (line, entry) = entries(content).next().unwrap_or((1, BStr::new("")));
            parse(entry).map_err(|cause| (line, cause))
        })
    }

    pub fn line(&mut self, name: &str) -> Option<BString> {
        self.value(name, |entry| Ok(entry.to_owned()))
    }

    pub fn number(&mut self, name: &str, default: u64) -> u64 {
        let parse = |entry: &BStr| match text(entry)? {
            "" => Ok(default),
            digits => digits
                .parse()
                .map_err(|_| format!("{entry:?} is not a number; write digits only, such as {default}")),
        };
        let number = self.value(name, parse).unwrap_or(default);
        self.numbers.insert(name.into(), number);
        number
    }

    /// What [`Self::number`] last gave for a file, be it the default.
    pub fn number_read(&self, name: &str) -> Option<u64> {
        self.numbers.get(name).copied()
    }

    /// A number of seconds, from one second to ten years.
    pub fn timeout(&mut self, name: &str, default: u64) -> Duration {
        let seconds = self.number(name, default);
        if seconds == 0 {
            let cause = format!("0 is not a time limit; write a number of seconds, such as {default}");
            self.faults.push(Fault {
                file: self.directory.join(name),
                line: None,
                cause,
                effect: Effect::LineIgnored,
            });
        }
        Duration::from_secs(if seconds == 0 { default } else { seconds.min(10 * 365 * 86_400) })
    }

    /// This host's name.
    pub fn me(&mut self) -> BString {
        let me = self.host("me");
        if me.is_none() && !self.faults.iter().any(|fault| fault.file.ends_with("me")) {
            self.complain("me", "is missing; write this host's full name in it, such as mail.example.org");
        }
        me.unwrap_or_default()
    }

    /// A host name that defaults to `me`.
    pub fn host_or_me(&mut self, name: &str) -> BString {
        self.host(name).unwrap_or_else(|| self.me())
    }

    fn host(&mut self, name: &str) -> Option<BString> {
        let parse = |entry: &BStr| match text(entry)?.trim_end_matches('.') {
            host if host.is_empty() || host.contains(NOT_IN_DOMAINS) => {
                Err(format!("{entry:?} is not a host name; write one such as mail.example.org"))
            }
            host if host.is_ascii() => Ok(host.into()),
            host => Ok(domain::key(host.as_bytes())),
        };
        self.value(name, parse)
    }

    fn parse<T>(&mut self, name: &str, parse: impl Fn(&[u8]) -> Result<T, (usize, String)>) -> Option<T> {
        let file = self.path(name);
        let fresh = read(&file).map_err(|cause| (None, cause)).and_then(|content| {
            let parsed = content.as_deref().map(&parse).transpose();
            Ok((parsed.map_err(|(line, cause)| (Some(line), cause))?, content))
        });
        match fresh {
            Ok((parsed, content)) => {
                last_good::set(file, content);
                parsed
            }
            Err((line, cause)) => {
                let good = last_good::get(&file);
                let effect = if good.is_some() { Effect::LastGoodValue } else { Effect::Fatal };
                let fault = Fault { file, line, cause, effect };
                if !self.faults.contains(&fault) {
                    self.faults.push(fault);
                }
                parse(good?.as_deref()?).ok()
            }
        }
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>, String> {
    let mut content = Vec::new();
    match fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("cannot be read: {error}")),
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            Err(format!("is over the limit of {MAX_FILE_BYTES} bytes"))
        }
        Ok(_) if content.contains(&0) => Err("holds NUL bytes, as UTF-16 does; save it as UTF-8".into()),
        Ok(_) => Ok(Some(content)),
    }
}

/// Lines ended by LF, CRLF or CR, without a byte-order mark.
fn lines(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = content.lines().flat_map(|line| line.split(|&byte| byte == b'\r'));
    // On any line, since files get joined.
    lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
}

/// The lines that say something, trimmed, each with its number.
fn entries(content: &[u8]) -> impl Iterator<Item = (usize, &BStr)> {
    let numbered = (1..).zip(lines(content).map(|line| line.trim_with(char::is_whitespace).as_bstr()));
    numbered.filter(|(_, entry)| !entry.is_empty() && !entry.starts_with(b"#"))
}

/// An entry as text, without a comment after it.
pub fn text(entry: &BStr) -> Result<&str, String> {
    let comment = [" #", "\t#"].iter().filter_map(|start| entry.find(start)).min();
    let value = entry[..comment.unwrap_or(entry.len())].to_str();
    value.map(str::trim_end).map_err(|_| format!("{entry:?} is not UTF-8; save the file as UTF-8"))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let effect = match self.effect {
            Effect::Fatal => "",
            Effect::LineIgnored => " (the line is ignored)",
            Effect::LastGoodValue => "; keeping the last good value",
        };
        write!(f, "{}{line}: {}{effect}", self.file.display(), self.cause)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Fault::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Faults {}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq)]
    struct Sample(u64, Option<Vec<BString>>);

    impl Settings for Sample {
        fn read(control: &mut Control) -> Self {
            Self(control.number("size", 7), control.list("names", |entry| Ok(entry.to_owned())))
        }
    }

    #[test]
    fn files_mean_the_same_however_they_were_saved() {
        let directory = tempfile::tempdir().unwrap();
        let saved: [&[u8]; 4] =
            [b"a\nb\n", b"\xef\xbb\xbfa\r\n\r\nb\r\n", b"# \xf0\xd2\xc9\n  a\t\nb", b"a\rb\r"];
        for names in saved {
            fs::write(directory.path().join("names"), names).unwrap();
            let sample: Sample = Control::at(directory.path()).load().unwrap();
            assert_eq!(sample, Sample(7, Some(vec!["a".into(), "b".into()])));
        }
    }

    #[test]
    fn a_broken_file_is_named_and_alone_keeps_its_last_good_value() {
        let directory = tempfile::tempdir().unwrap();
        let mut control = Control::at(directory.path());
        last_good::keep_in_memory();
        fs::write(directory.path().join("size"), "100 # bytes\n").unwrap();
        assert_eq!(control.load::<Sample>().unwrap(), Sample(100, None));

        fs::write(directory.path().join("size"), "# limit\n25M\n").unwrap();
        fs::write(directory.path().join("names"), "").unwrap();
        let (sample, faults) = control.examine::<Sample>();
        assert_eq!(sample, Sample(100, Some(vec![])));
        assert!(faults[0].to_string().ends_with(
            "/size:2: \"25M\" is not a number; write digits only, such as 7; keeping the last good value"
        ));

        let never_good = tempfile::tempdir().unwrap();
        fs::write(never_good.path().join("size"), "25M\n").unwrap();
        assert!(Control::at(never_good.path()).load::<Sample>().is_err());
    }
}
