//! Serving a Unix socket with a thread for each connection.

use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{io, thread};

use nextmail_system::{descriptors, log};
use parking_lot::Mutex;

use crate::Link;

/// A server hangs up on a connection that has had no request for this long.
pub const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// Calls `handle` with each connection and its caller's UID. `allowance` says how many
/// connections a UID may have at once; any more are closed unanswered.
pub fn serve(
    listener: &UnixListener,
    allowance: impl Fn(u32) -> usize,
    handle: impl Fn(Link, u32) -> io::Result<()> + Sync,
) -> ! {
    let open = Mutex::new(HashMap::<u32, usize>::new());
    let (open, handle) = (&open, &handle);
    let release = move |uid| *open.lock().entry(uid).or_default() -= 1;
    thread::scope(|scope| {
        loop {
            let accepted = listener.accept().and_then(|(stream, _)| {
                let uid = descriptors::peer_uid(&stream)?;
                match open.lock().entry(uid).or_default() {
                    count if *count < allowance(uid) => *count += 1,
                    _ => return Ok(()),
                }
                let converse = move || {
                    let ended = Link::new(stream).with_timeout(IDLE_LIMIT).and_then(|link| handle(link, uid));
                    if let Err(error) = ended
                        && !Link::is_closed(&error)
                        && error.kind() != io::ErrorKind::WouldBlock
                    {
                        log::warning(format_args!("dropped a connection from UID {uid}: {error}"));
                    }
                    release(uid);
                };
                thread::Builder::new().spawn_scoped(scope, converse).map(drop).inspect_err(|_| release(uid))
            });
            if let Err(error) = accepted {
                log::warning(format_args!("cannot take a connection: {error}"));
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}
