//! Calling a program that has `qmail-queue`'s interface.

use std::ffi::OsString;
use std::io::{self, BufWriter, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nextmail_ipc::submit::{NotQueued, Queued, Receipt};
use nextmail_mail::{Envelope, MessageId, printable};
use nextmail_system::{clock, descriptors, process};

use crate::limited::{LimitedChild, LimitedPipe};
use crate::queue_exit as exit;

/// Where a program may write its own reason: the patched qmails and simscan use 4, notqmail 6.
const REASON_DESCRIPTORS: [i32; 2] = [4, 6];
const LONGEST_REASON: usize = 255;

/// The fields are dropped in this order, which cancels the message and then waits.
pub struct QueueProgram {
    message: io::Result<BufWriter<LimitedPipe>>,
    envelope: LimitedPipe,
    reason: PipeReader,
    child: LimitedChild,
}

impl QueueProgram {
    pub fn start(
        root: &Path,
        program: &Path,
        variables: &[(OsString, OsString)],
        limit: Duration,
    ) -> Result<Self, NotQueued> {
        let start = || {
            let ((their_message, message), (their_envelope, envelope)) = (io::pipe()?, io::pipe()?);
            let (reason, their_reason) = io::pipe()?;
            let mut command = Command::new(root.join(program));
            command.current_dir(root).env_remove(descriptors::VARIABLE).envs(variables.iter().cloned());
            command.stdin(their_message).stdout(their_envelope).process_group(0);
            let (message, envelope) = (LimitedPipe::new(message, limit)?, LimitedPipe::new(envelope, limit)?);
            let asked = std::env::var("ERROR_FD")
                .ok()
                .and_then(|number| number.parse().ok())
                .filter(|number| (3..64).contains(number));
            let numbers: Vec<_> = REASON_DESCRIPTORS.into_iter().chain(asked).collect();
            let child = LimitedChild {
                child: process::spawn_with_descriptor(command, their_reason.as_fd(), &numbers)?,
                limit,
            };
            io::Result::Ok(Self {
                message: Ok(BufWriter::with_capacity(64 << 10, message)),
                envelope,
                reason,
                child,
            })
        };
        start().map_err(|error| NotQueued::Unavailable(format!("cannot run {}: {error}", program.display())))
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if let Ok(message) = &mut self.message
            && let Err(error) = message.write_all(bytes)
        {
            self.message = Err(error);
        }
    }

    pub fn commit(self, envelope: &Envelope) -> Receipt {
        let Self { message, envelope: mut pipe, mut reason, mut child } = self;
        let flushed = message.and_then(|mut message| message.flush());
        let records = crate::envelope::encode(envelope);
        let sent = flushed.and_then(|()| pipe.write_all(records.as_deref().unwrap_or_default()));
        drop(pipe);
        if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
            child.limit = Duration::ZERO;
        }

        // The reason is short enough to wait in its pipe, which a child of the program may still hold.
        let code = child.wait()?.code();
        let mut text = [0; LONGEST_REASON];
        let length = if descriptors::is_readable(&reason) { reason.read(&mut text)? } else { 0 };
        match code {
            _ if records.is_none() => Err(NotQueued::BadAddress),
            Some(0) => {
                Ok(sent.map(|()| Queued { id: MessageId(child.child.id().into()), born: clock::now() })?)
            }
            Some(code) => Err(refusal(code as u8, &text[..length])),
            None => Err(NotQueued::Unavailable("the queue program was killed".into())),
        }
    }
}

fn refusal(code: u8, reason: &[u8]) -> NotQueued {
    let said = |status: &str, text: &str| NotQueued::Program { status: status.into(), text: text.into() };
    match (code, reason) {
        (exit::OWN_REASON | exit::OTHER_OWN_REASON, [b'D', text @ ..]) if text.len() >= 2 => {
            said("5.3.0", printable(text).trim())
        }
        (exit::OWN_REASON | exit::OTHER_OWN_REASON, [b'Z', text @ ..]) if text.len() >= 2 => {
            said("4.3.0", printable(text).trim())
        }
        (exit::ADDRESS_TOO_LONG | exit::OLD_ADDRESS_TOO_LONG, _) => NotQueued::BadAddress,
        (exit::REFUSED, _) => said("5.3.0", "the mail server has refused the message"),
        (exit::FIRST_PERMANENT..=exit::LAST_PERMANENT, _) => {
            said("5.3.0", &format!("the queue program has refused the message (exit {code})"))
        }
        (exit::DEFERRED, _) => said("4.3.0", "the mail server has put off the message"),
        (exit::TIMED_OUT, _) => said("4.4.1", "the connection to the mail server timed out"),
        (exit::NOT_CONNECTED, _) => said("4.4.1", "the mail server refused the connection"),
        (exit::CONNECTION_LOST, _) => said("4.4.2", "the connection to the mail server was lost"),
        _ => said("4.3.0", &format!("the queue program has failed (exit {code})")),
    }
}
