//! Passing TLS keys, which only root can read, to a server: at its start, and whenever they change.

use std::time::Duration;
use std::{io, thread};

use nextmail_control::certificates;
use nextmail_ipc::Link;
use nextmail_system::descriptors;
use nextmail_system::watch::Stamp;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Until the server exits. Nothing is ever read from it.
pub fn keep_sending(mut server: Link) -> io::Result<()> {
    let mut sent = None;
    while !descriptors::is_readable(server.stream()) {
        let stamps: Vec<_> =
            certificates::find().into_iter().map(|(path, _)| (Stamp::of(&path), path)).collect();
        if sent.as_ref() != Some(&stamps) {
            server.send(&certificates::read_all())?;
            sent = Some(stamps);
        }
        thread::sleep(CHECK_EVERY);
    }
    Ok(())
}
