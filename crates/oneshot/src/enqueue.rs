//! The way into the queue for every one-shot program.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nextmail_control::layout;
use nextmail_ipc::Link;
use nextmail_ipc::submit::{self, NotQueued, Receipt, Upload};
use nextmail_mail::{Envelope, Origin};

use crate::queue_program::QueueProgram;
use crate::{QUEUE_VARIABLE, SitePrograms};

/// One message, with LF line ends. Dropping it queues nothing. A write never fails: any trouble is
/// reported by [`Self::commit`], so that a server can read its client to the end.
pub struct Enqueue(Result<Way, NotQueued>);

enum Way {
    Daemon(Link, Upload),
    Program(QueueProgram),
}

impl Enqueue {
    /// The site's queue program if it has one, else `queue-submit` if it is running, else `qmail-queue`.
    /// `variables` are added to a program's environment, and may name the program.
    pub fn open(root: &Path, origin: Origin, variables: &[(OsString, OsString)]) -> Self {
        let given =
            variables.iter().rev().find(|(name, _)| name == QUEUE_VARIABLE).map(|(_, value)| value.clone());
        let usual =
            crate::load::<SitePrograms>(root).map_err(|faults| NotQueued::Unavailable(faults.to_string()));
        let way = usual.and_then(|usual| {
            let program = given.or(usual.queue).filter(|program| !program.is_empty()).map(PathBuf::from);
            if program.is_none()
                && let Ok(link) = Link::connect(root.join(layout::SUBMIT_SOCKET), submit::TIMEOUT)
            {
                return Ok(Way::Daemon(link, Upload::new(origin)));
            }
            let program = program.unwrap_or_else(|| Path::new(layout::BIN).join("qmail-queue"));
            QueueProgram::start(root, &program, variables).map(Way::Program)
        });
        Self(way)
    }

    /// A program's receipt has its process id in place of the message's id. DSN parameters do not
    /// reach a program, since qmail's envelope has no room for them.
    pub fn commit(self, envelope: &Envelope) -> Receipt {
        match self.0? {
            Way::Daemon(mut link, upload) => upload.finish(&mut link, envelope)?,
            Way::Program(program) => program.commit(envelope),
        }
    }
}

impl Write for Enqueue {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Ok(Way::Daemon(link, upload)) => {
                if let Err(error) = upload.write(link, bytes) {
                    self.0 = Err(error.into());
                }
            }
            Ok(Way::Program(program)) => program.write(bytes),
            Err(_) => {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
