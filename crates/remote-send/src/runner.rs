//! `remote-runner`: stands in for `remote-send`, and runs the site's `QMAILREMOTE` for each recipient.

use std::ffi::{OsStr, OsString};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use bstr::ByteSlice;
use nextmail_control::{Accounts, Settings, Watched};
use nextmail_dotqmail::private_copy;
use nextmail_dotqmail::program::{Ending, Finished};
use nextmail_ipc::delivery::{Content, RemoteRequest, TimedOut};
use nextmail_ipc::{Link, inherited};
use nextmail_mail::{Address, Outcome};
use nextmail_oneshot::SitePrograms;
use nextmail_system::descriptors::{self, Inherited};
use nextmail_system::{process, signals};

use crate::reports;
use crate::settings::RunnerSettings;

/// Twice the most that `concurrencyremote` can be, to leave room for links that are closing.
const MOST_CONNECTIONS: usize = 1024;

struct Runner {
    program: OsString,
    settings: Watched<RunnerSettings>,
}

pub fn run() -> anyhow::Result<()> {
    let listener: UnixListener = Inherited::claim()?.one(inherited::LISTENER)?;
    signals::drain_on_term()?;
    let program = SitePrograms::load()?.remote.context("QMAILREMOTE is not set")?;
    let (runner, manager) = (Runner { program, settings: Watched::load()? }, Accounts::load()?.qmails.uid);
    let allowance = |uid| if uid == manager || uid == 0 { MOST_CONNECTIONS } else { 0 };
    nextmail_ipc::serve(&listener, allowance, |link, _| runner.take_jobs(link))
}

impl Runner {
    fn take_jobs(&self, mut link: Link) -> io::Result<()> {
        loop {
            let (request, mut content) = Content::receive(&mut link)?;
            let RemoteRequest::Deliver(job) = request else {
                content.report(&Vec::<TimedOut>::new())?;
                continue;
            };
            let _busy = signals::busy()?;
            let recipients = job.envelope.recipients.iter();
            let outcomes: Vec<_> = recipients
                .map(|one| self.deliver(&job.envelope.sender, &one.address, &mut content))
                .collect();
            content.report(&outcomes)?;
        }
    }

    /// Only a report can bounce mail. A program that is missing or broken is the site's fault.
    fn deliver(&self, sender: &Address, recipient: &Address, content: &mut Content<'_>) -> Outcome {
        let host = recipient.domain().unwrap_or_default();
        let called = self.call([host, sender.as_bytes(), recipient.as_bytes()], content);
        let output = called.as_ref().ok().and_then(|finished| finished.output.clone()).unwrap_or_default();
        let trouble = match called.map(|finished| finished.ending) {
            Ok(Ending::Exit(0)) => match reports::read(&output, host) {
                Some(outcome) => return outcome,
                None => "made no report".into(),
            },
            Ok(Ending::Exit(code)) => format!("exited with {code}"),
            Ok(Ending::Signal) => "was killed".into(),
            Ok(Ending::TimedOut) => "ran out of time and was stopped".into(),
            Err(error) => format!("cannot be run: {error}"),
        };
        let mut outcome = Outcome::deferral("4.3.0", format_args!("{} {trouble}.", self.program.display()));
        outcome.text.splice(..0, output.replace("\0", "\n"));
        outcome
    }

    fn call(&self, arguments: [&[u8]; 3], content: &mut Content<'_>) -> io::Result<Finished> {
        content.rewind()?;
        let (pipe, output) = io::pipe()?;
        let mut command = Command::new(&self.program);
        command.args(arguments.map(OsStr::from_bytes)).env_remove(descriptors::VARIABLE).process_group(0);
        command.stdin(private_copy(content)?).stdout(output.try_clone()?).stderr(output);
        let child = process::spawn_with_descriptor(command, pipe.as_fd(), &[])?;
        Finished::wait_for(child, Some(pipe), self.settings.current().time_limit)
    }
}
