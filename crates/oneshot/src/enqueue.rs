//! The way into the queue for every one-shot program.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nextmail_control::{layout, programs};
use nextmail_ipc::submit::{NotQueued, Receipt};
use nextmail_mail::{Envelope, Origin};

use crate::queue_program::QueueProgram;
use crate::{QUEUE_VARIABLE, SitePrograms, Spool};

/// One message, with LF line ends. Dropping it queues nothing. A write never fails: any trouble is
/// reported by [`Self::commit`], so that a server can read its client to the end.
pub struct Enqueue(Result<Way, NotQueued>);

enum Way {
    Spooled { spool: Spool, root: PathBuf, origin: Origin, limit: Duration },
    Program(QueueProgram),
}

impl Enqueue {
    /// The site's queue program if it has one, else `queue-submit` if it is running, else `qmail-queue`.
    /// `variables` are added to the site's program's environment, and may name it.
    pub fn open(root: &Path, origin: Origin, variables: &[(OsString, OsString)]) -> Self {
        let given =
            variables.iter().rev().find(|(name, _)| name == QUEUE_VARIABLE).map(|(_, value)| value.clone());
        let usual =
            crate::load::<SitePrograms>(root).map_err(|faults| NotQueued::Unavailable(faults.to_string()));
        let way = usual.and_then(|usual| {
            let program = given.or(usual.queue).filter(|program| !program.is_empty()).map(PathBuf::from);
            match program {
                Some(program) => {
                    QueueProgram::start(root, &program, variables, usual.queue_limit).map(Way::Program)
                }
                None => Ok(Way::Spooled {
                    spool: Spool::default(),
                    root: root.into(),
                    origin,
                    limit: usual.queue_limit,
                }),
            }
        });
        Self(way)
    }

    /// A program's receipt has its process id in place of the message's id. DSN parameters do not
    /// reach a program, since qmail's envelope has no room for them.
    pub fn commit(self, envelope: &Envelope) -> Receipt {
        let (mut spool, root, origin, limit) = match self.0? {
            Way::Program(program) => return program.commit(envelope),
            Way::Spooled { spool, root, origin, limit } => (spool, root, origin, limit),
        };
        spool.offer_to_daemon(&root, &origin, envelope).unwrap_or_else(|| {
            let mut program = QueueProgram::start(&root, &layout::in_bin(programs::SET_ID), &[], limit)?;
            spool.replay(|bytes| {
                program.write(bytes);
                Ok(())
            })?;
            program.commit(envelope)
        })
    }
}

impl Write for Enqueue {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Ok(Way::Spooled { spool, .. }) => {
                if let Err(error) = spool.write(bytes) {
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
