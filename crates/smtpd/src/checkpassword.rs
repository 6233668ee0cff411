//! Logins, judged by the checkpassword program that a run script names.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nextmail_smtp::server::Mechanism::{CramMd5, Login, Plain};
use nextmail_smtp::server::{AuthOffer, Credentials, LoginVerdict, Mechanism};
use nextmail_system::{log, process};
use tokio::time::{Instant, sleep};

use crate::SmtpdSettings;
use crate::variables::Variables;

/// What a checkpassword program reads.
const MOST_BYTES: usize = 512;
const DEADLINE: Duration = Duration::from_secs(60);
const AFTER_A_WRONG_LOGIN: Duration = Duration::from_secs(1);

pub struct Checker {
    /// The first AUTH patches take this before the program.
    host: Option<OsString>,
    command: Vec<OsString>,
}

impl Checker {
    /// From `[hostname] checkprog subprog...`.
    pub fn from_arguments(mut command: Vec<OsString>) -> Option<Self> {
        let is_true = |word: &OsString| Path::new(word).ends_with("true");
        let starts_with_host = match &command[..] {
            [] => return None,
            [_] => None,
            [_, _] => Some(false),
            [first, ..] if first.as_encoded_bytes().contains(&b'/') => Some(false),
            [first, ..] if !is_program(first) => Some(true),
            [_, second, ..] if is_true(second) || !is_program(second) => Some(false),
            // A host may be called `mail`, as a program is.
            [.., last] => is_true(last).then_some(true),
        };
        // A wrong guess, or a slip in the run script, must not make `true` the judge of passwords.
        let Some(starts_with_host) = starts_with_host.filter(|&skips| !is_true(&command[usize::from(skips)]))
        else {
            log::warning(
                "AUTH is off: write [hostname] checkprog subprog..., with the full path of checkprog",
            );
            return None;
        };
        Some(Self { host: starts_with_host.then(|| command.remove(0)), command })
    }

    /// `None` if logins are off.
    pub fn offer(
        checker: Option<&Self>,
        variables: &Variables<'_>,
        settings: &SmtpdSettings,
    ) -> anyhow::Result<Option<AuthOffer>> {
        let setting = variables.get("SMTPAUTH").map(|setting| setting.to_ascii_lowercase());
        let is_compulsory = setting.as_ref().is_some_and(|setting| setting.starts_with(b"!"));
        let Some(checker) = checker else {
            anyhow::ensure!(
                !is_compulsory,
                "SMTPAUTH demands a login, but no checkpassword program is named"
            );
            return Ok(None);
        };
        let mechanisms: &[Mechanism] = match setting.as_ref().map(|setting| &setting[is_compulsory.into()..])
        {
            Some(b"-" | b"0") => return Ok(None),
            Some(b"cram") => &[CramMd5],
            Some(b"+cram") => &[Login, Plain, CramMd5],
            None if checker.host.is_some() => &[Login, Plain, CramMd5],
            None if !settings.offers_auth => return Ok(None),
            _ => &[Login, Plain],
        };
        let host = checker.host.as_ref().filter(|host| !host.is_empty());
        Ok(Some(AuthOffer {
            mechanisms,
            // The patches that know no SMTPAUTH take passwords in clear.
            needs_tls: variables.switch("FORCETLS").unwrap_or(setting.is_some()),
            is_compulsory,
            sender_must_be_login: variables.is_on("FORCEAUTHMAILFROM"),
            host: host.map_or(settings.me.clone(), |host| host.as_encoded_bytes().into()),
            nonce: u64::from_ne_bytes(process::random()?),
        }))
    }

    pub async fn check(&self, credentials: &Credentials) -> LoginVerdict {
        let Credentials { login, password, challenge } = credentials;
        let input = bstr::join([0], [login, password, &challenge.clone().unwrap_or_default(), &"".into()]);
        let cause = match input.len() {
            ..=MOST_BYTES => match self.run(&input).await {
                Ok(Some(0)) => return LoginVerdict::Right,
                Ok(Some(code @ (2 | 111))) => Some(format!("it exited with {code}")),
                Ok(Some(_)) => None,
                Ok(None) => Some("it was killed".into()),
                Err(error) => Some(error.to_string()),
            },
            _ => None,
        };
        let Some(cause) = cause else {
            sleep(AFTER_A_WRONG_LOGIN).await;
            return LoginVerdict::Wrong;
        };
        log::warning(format_args!("cannot check a login with {}: {cause}", self.command[0].display()));
        LoginVerdict::CannotTell
    }

    async fn run(&self, input: &[u8]) -> io::Result<Option<i32>> {
        // So little fits in any pipe.
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(input)?;
        drop(writer);
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        let (mut child, start) =
            (process::spawn_with_descriptor(command, reader.as_fd(), &[3])?, Instant::now());
        while start.elapsed() < DEADLINE {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code());
            }
            sleep(start.elapsed() / 8).await;
        }
        // One that is set-id may be beyond our signals, and must not be waited for then.
        let _ = child.kill().and_then(|()| child.wait());
        Err(io::Error::other(format!("it took over {} seconds", DEADLINE.as_secs())))
    }
}

fn is_program(word: &OsStr) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|place| place.join(word).is_file())
}
