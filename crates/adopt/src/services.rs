//! The site's services: what is running, and what its run scripts would run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use nextmail_control::{Accounts, layout};
use nextmail_install::system_account;

use crate::files;
use crate::processes::{self, Process};
use crate::script::Script;

/// Where daemontools and runit look for services, and where qmail's are kept.
const PLACES: [&str; 5] = ["/service", "/etc/service", "/var/service", "/etc/sv", "supervise"];
const LISTENERS: [&str; 4] = ["tcpserver", "sslserver", "tcpsvd", "s6-tcpserver"];

/// The options of `tcpserver` that take a value.
const VALUED_OPTIONS: &str = "xcgubltB";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Send,
    Smtp,
    Qmqp,
    Qmtp,
}

pub struct Service {
    pub kind: Kind,
    /// Its run script, if it has one.
    pub script: Option<PathBuf>,
    /// The listener's process, if it is running.
    pub(crate) process: Option<Process>,
    pub(crate) words: Vec<String>,
    pub(crate) variables: BTreeMap<String, String>,
    /// The variables that the run script is seen to pass on.
    pub(crate) exported: BTreeSet<String>,
    /// A listener that any user could have started. Nothing is taken from it.
    pub(crate) is_foreign: bool,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Send, Self::Smtp, Self::Qmqp, Self::Qmtp];

    pub fn program(self) -> &'static str {
        ["qmail-start", "qmail-smtpd", "qmail-qmqpd", "qmail-qmtpd"][self as usize]
    }
}

pub fn find(accounts: &Accounts) -> Vec<Service> {
    let processes: Vec<_> = processes::all().collect();
    let supervised = processes.iter().filter_map(|process| process.supervised_directory());
    let mut scripts: Vec<_> = supervised
        .chain(PLACES.iter().flat_map(files::listing))
        .filter_map(|directory| Some(directory.canonicalize().ok()?.join("run")))
        .collect();
    scripts.sort();
    scripts.dedup();
    let mut services: Vec<_> = scripts.into_iter().filter_map(Service::of_script).collect();
    if !services.iter().any(|service| service.kind == Kind::Send) {
        services.extend(std::path::absolute("rc").ok().and_then(Service::of_script));
    }
    for running in processes.into_iter().filter_map(|process| Service::of_listener(process, accounts)) {
        match services.iter_mut().find(|known| running.script.is_some() && known.script == running.script) {
            Some(known) => {
                known.variables.extend(running.variables);
                known.exported.extend(running.exported);
                (known.process, known.words) = (running.process, running.words);
            }
            None => services.push(running),
        }
    }
    services
}

impl Service {
    fn of_script(path: PathBuf) -> Option<Self> {
        let script = Script::read(&path);
        let kind = Kind::ALL.into_iter().find(|kind| script.runs(kind.program()))?;
        Some(Self {
            kind,
            script: Some(path),
            process: None,
            words: script.words,
            variables: script.variables,
            exported: script.exported,
            is_foreign: false,
        })
    }

    fn of_listener(process: Process, accounts: &Accounts) -> Option<Self> {
        let is_listener = |process: Process| LISTENERS.contains(&process.name().as_str());
        // A child of a listener is only a connection that is about to be served.
        if !is_listener(process) || process.parent().is_some_and(is_listener) {
            return None;
        }
        let words: Vec<String> =
            process.arguments().iter().map(|word| word.to_string_lossy().into()).collect();
        let kind = Kind::ALL.into_iter().find(|kind| {
            let ours = files::identity(layout::in_bin(kind.program()));
            let mut named = words.iter().map(Path::new).filter(|word| files::name_of(word) == kind.program());
            ours.is_some() && named.any(|word| process.resolve(word) == ours)
        })?;
        let mut service = Self {
            kind,
            script: None,
            process: Some(process),
            words: Vec::new(),
            variables: BTreeMap::new(),
            exported: BTreeSet::new(),
            is_foreign: !process
                .uid()
                .is_some_and(|uid| accounts.is_service(uid) || accounts.may_receive_mail(uid)),
        };
        if service.is_foreign {
            return Some(service);
        }
        service.words = words;
        service.variables = (process.environment().into_iter())
            .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
            .collect();
        if let Some(parent) = process.parent()
            && let Some(directory) = parent.supervised_directory()
        {
            service.script = Some(directory.join("run"));
            service
                .exported
                .extend(service.variables.keys().filter(|name| parent.variable(name).is_none()).cloned());
        }
        Some(service)
    }

    /// The value of one of the listener's options, or an empty one for a flag.
    fn option(&self, letter: char) -> Option<&str> {
        let is_listener = |word: &&String| LISTENERS.contains(&files::name_of(Path::new(word)));
        let mut words = self.words.iter().skip_while(|word| !is_listener(word)).skip(1);
        while let Some(letters) = words.next()?.strip_prefix('-') {
            let end = letters.find(|found| VALUED_OPTIONS.contains(found));
            let (flags, valued) = letters.split_at(end.unwrap_or(letters.len()));
            let value = match valued.len() {
                0 => "",
                1 => words.next()?,
                _ => &valued[1..],
            };
            if flags.contains(letter) || valued.starts_with(letter) {
                return Some(if flags.contains(letter) { "" } else { value });
            }
        }
        None
    }

    /// The compiled tcprules file that it names.
    pub(crate) fn rules(&self) -> Option<PathBuf> {
        let started_in = self.process.and_then(|process| process.path("cwd").read_link().ok());
        let directory = started_in.or_else(|| Some(self.script.as_ref()?.parent()?.into()));
        Some(directory.unwrap_or_default().join(self.option('x')?).components().collect())
    }

    /// Who serves its connections, if that can be told.
    pub(crate) fn uid(&self) -> Option<u32> {
        let after = |program: &str| {
            let mut words = self.words.iter().skip_while(|word| files::name_of(Path::new(word)) != program);
            words.nth(1).map(String::as_str)
        };
        let named = after("setuidgid").or(self.option('u')).or(self.option('U').and(after("envuidgid")));
        match (named, self.process) {
            // Such as 89, qmaild or `id -u qmaild`.
            (Some(named), _) => {
                let user = named.rsplit(' ').next()?.split(':').next()?;
                user.parse().ok().or_else(|| Some(system_account(user).ok()??.uid))
            }
            (None, Some(process)) => process.uid(),
            (None, None) => after("chpst").is_none().then_some(0),
        }
    }

    /// Whether `qmail-smtpd` is given a program to check passwords with.
    pub(crate) fn checks_passwords(&self) -> bool {
        let arguments = self.words.iter().rev().take_while(|word| !word.ends_with(self.kind.program()));
        self.kind == Kind::Smtp
            && arguments.filter(|word| word.contains('/') && !word.contains('>')).count() > 1
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.script, self.process) {
            (Some(script), _) => write!(f, "{}", script.display()),
            (None, process) => write!(f, "the listener with pid {}", processes::numbers(process.as_slice())),
        }
    }
}
