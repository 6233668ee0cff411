//! `runner`: runs a site's own programs, one at a time, outside the worker's sandbox.

use std::io;
use std::os::unix::net::UnixStream;

use nextmail_dotqmail::program::{Finished, Program};
use nextmail_ipc::{IDLE_LIMIT, Link, inherited};
use nextmail_system::descriptors::Inherited;

pub(crate) type Report = Result<Finished, String>;

pub fn run() -> anyhow::Result<()> {
    let worker: UnixStream = Inherited::claim()?.one(inherited::PARENT)?;
    let mut link = Link::new(worker).with_timeout(IDLE_LIMIT)?;
    while let Ok((program, Some(message))) = link.receive_with::<Program>() {
        let report: Report = program.run(message.into()).map_err(|error: io::Error| error.to_string());
        link.send(&report)?;
    }
    Ok(())
}
