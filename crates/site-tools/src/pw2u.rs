//! `qmail-pw2u`.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use bstr::{BStr, BString, ByteSlice};
use lexopt::Arg::{Short, Value};
use nextmail_control::{BadEntry, Control, layout};
use nextmail_oneshot::Failure;

const USAGE: &str = "usage: qmail-pw2u [-/ohHuUC] [-cCHAR] <passwd";
const LONGEST_LINE: u64 = 64 << 10;

#[derive(PartialEq)]
enum Homes {
    SkipMissing,
    MustExist,
    Unchecked,
}

struct Options {
    homes: Homes,
    allows_capitals: bool,
    /// What parts a name from its extension in an address.
    separator: Option<u8>,
    /// What follows `.qmail` in the name of an extension's file.
    dash: &'static [u8],
}

/// The files in `users/`, by login in lower case.
struct Choices {
    included: Option<HashSet<Vec<u8>>>,
    excluded: HashSet<Vec<u8>>,
    mail_names: HashMap<Vec<u8>, Vec<u8>>,
}

/// Nothing is printed until all is known to be good.
struct Table {
    options: Options,
    text: Vec<u8>,
    /// `user:uid:gid:home`, by login in lower case.
    accounts: HashMap<Vec<u8>, Vec<u8>>,
    has_alias: bool,
}

pub fn run() -> Result<u8, Failure> {
    let mut table =
        Table { options: Options::parse()?, text: Vec::new(), accounts: HashMap::new(), has_alias: false };
    let mut files = Control::at(&nextmail_oneshot::enter_root()?.join(layout::USERS));
    let choices = Choices::read(&mut files);
    files.finish()?;

    let mut input = io::stdin().lock();
    for number in 1.. {
        let mut line = Vec::new();
        let at_line = |cause| Failure::temporary(format_args!("line {number} of the input: {cause}"));
        match input.by_ref().take(LONGEST_LINE + 1).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            1..=LONGEST_LINE => table.add_account(&line, &choices).map_err(at_line)?,
            _ => return Err(at_line(format!("it is over {LONGEST_LINE} bytes"))),
        }
    }
    if !table.has_alias {
        return Err(Failure::temporary("the input has no usable account named alias"));
    }
    let subusers = files.list("subusers", |line| table.subuser(line)).unwrap_or_default();
    let appended = files.list("append", |line| Ok([line, &b"\n"[..]].concat())).unwrap_or_default();
    files.finish()?;
    io::stdout().write_all(&[table.text, subusers.concat(), appended.concat(), b".\n".into()].concat())?;
    Ok(0)
}

impl Options {
    fn parse() -> Result<Self, Failure> {
        let mut options =
            Self { homes: Homes::SkipMissing, allows_capitals: false, separator: Some(b'-'), dash: b"-" };
        let mut parser = nextmail_oneshot::options();
        while let Some(argument) = parser.next()? {
            match argument {
                Short('/') => options.dash = b"-/",
                Short('o') => options.homes = Homes::SkipMissing,
                Short('h') => options.homes = Homes::MustExist,
                Short('H') => options.homes = Homes::Unchecked,
                Short(letter @ ('u' | 'U')) => options.allows_capitals = letter == 'u',
                Short('c') => options.separator = parser.value()?.as_bytes().first().copied(),
                Short('C') => options.separator = None,
                Value(_) => break,
                _ => return Err(Failure::permanent(USAGE)),
            }
        }
        Ok(options)
    }
}

impl Choices {
    fn read(files: &mut Control) -> Self {
        let login = |line: &BStr| Ok(line.to_ascii_lowercase());
        let names = |line: &BStr| match line.split_once_str(":") {
            Some((login, names)) => Ok((login.to_ascii_lowercase(), names.to_vec())),
            None => Err(BadEntry::Ignored(format!("{line:?} has no colon; write USER:NAME:NAME"))),
        };
        Self {
            included: files.list("include", login).map(HashSet::from_iter),
            excluded: files.list("exclude", login).into_iter().flatten().collect(),
            mail_names: files.list("mailnames", names).into_iter().flatten().collect(),
        }
    }

    fn allow(&self, login: &[u8]) -> bool {
        self.included.as_ref().is_none_or(|included| included.contains(login))
            && !self.excluded.contains(login)
    }
}

impl Table {
    /// Lines that describe no account, such as comments and those of NIS, are passed over.
    fn add_account(&mut self, line: &[u8], choices: &Choices) -> Result<(), String> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let fields: Vec<_> = line.splitn_str(7, ":").collect();
        let [user, _, uid, gid, _, home, _] = fields[..] else { return Ok(()) };
        let Ok(number @ 1..) = uid.to_str_lossy().parse::<u32>() else { return Ok(()) };
        let login = user.to_ascii_lowercase();
        let is_wanted = (self.options.allows_capitals || login == user) && choices.allow(&login);
        if line.contains(&0) || user.starts_with(b"#") || !is_wanted || !self.owns(number, home)? {
            return Ok(());
        }
        let (account, dash) = ([user, uid, gid, home].join(&b':'), self.options.dash);
        if user == b"alias" {
            self.text.extend(assignment(b"+", &account, dash, b""));
            self.has_alias = true;
        }
        let names = choices.mail_names.get(&login).map_or(user, Vec::as_slice);
        for name in names.split_str(":").filter(|name| !name.is_empty()) {
            self.text.extend(assignment(&[b"=", name].concat(), &account, b"", b""));
            self.text.extend(self.extensions(name, &account, b""));
        }
        self.accounts.insert(login, account);
        Ok(())
    }

    fn owns(&self, uid: u32, home: &[u8]) -> Result<bool, String> {
        if self.options.homes == Homes::Unchecked {
            return Ok(true);
        }
        match std::fs::metadata(OsStr::from_bytes(home)) {
            Ok(found) => Ok(found.uid() == uid),
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && self.options.homes == Homes::SkipMissing =>
            {
                Ok(false)
            }
            Err(error) => Err(format!("cannot look at {:?}: {error}", home.as_bstr())),
        }
    }

    fn subuser(&self, line: &BStr) -> Result<Vec<u8>, BadEntry> {
        let [name, user, extension, _] = line.splitn_str(4, ":").collect::<Vec<_>>()[..] else {
            return Err(BadEntry::Ignored(format!("{line:?} is not NAME:USER:EXT: with three colons")));
        };
        let account = self.accounts.get(&user.to_ascii_lowercase());
        let account = account
            .ok_or_else(|| format!("the input has no usable account named {}", BString::from(user)))?;
        let exact = assignment(&[b"=", name].concat(), account, self.options.dash, extension);
        Ok([exact, self.extensions(name, account, &[extension, b"-"].concat())].concat())
    }

    /// The line for a name's extensions, if addresses may have any.
    fn extensions(&self, name: &[u8], account: &[u8], start: &[u8]) -> Vec<u8> {
        let line =
            |separator| assignment(&[b"+", name, &[separator]].concat(), account, self.options.dash, start);
        self.options.separator.map(line).unwrap_or_default()
    }
}

fn assignment(key: &[u8], account: &[u8], dash: &[u8], extension: &[u8]) -> Vec<u8> {
    [key, account, dash, extension, b"\n"].join(&b':')
}
