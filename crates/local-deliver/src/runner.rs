//! `runner`: runs a site's own programs, one at a time, outside the worker's sandbox.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;

use nextmail_dotqmail::program::Program;
use nextmail_ipc::{IDLE_LIMIT, Link, inherited};
use nextmail_mail::{Envelope, Origin};
use nextmail_oneshot::Enqueue;
use nextmail_system::descriptors::Inherited;
use nextmail_system::memory_limits::SiteLimits;
use serde::{Deserialize, Serialize};

/// Each comes with a private copy of the message.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a `Result<Finished, String>`.
    Run(Program),
    /// Through `QMAILQUEUE`. Answered with a `Receipt`.
    Forward(Envelope),
}

pub fn run() -> anyhow::Result<()> {
    nextmail_system::signals::leave_to_caller()?;
    SiteLimits::inherited().apply()?;
    let worker: UnixStream = Inherited::claim()?.one(inherited::PARENT)?;
    let mut link = Link::new(worker).with_timeout(IDLE_LIMIT)?.with_limit(nextmail_ipc::submit::FRAME_LIMIT);
    while let Ok((request, Some(message))) = link.receive_with() {
        let message = File::from(message);
        match request {
            Request::Run(program) => link.send(&program.run(message).map_err(|error| error.to_string()))?,
            Request::Forward(envelope) => {
                let mut queue = Enqueue::open(&nextmail_oneshot::root(), Origin::Forward, &[]);
                io::copy(&mut BufReader::new(message), &mut queue)?;
                link.send(&queue.commit(&envelope))?;
            }
        }
    }
    Ok(())
}
