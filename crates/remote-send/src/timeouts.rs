//! `qmail-tcpto` and `qmail-tcpok`: the running `remote-send`'s table of addresses that timed out.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use nextmail_control::layout;
use nextmail_ipc::Link;
use nextmail_ipc::delivery::{NoContent, RemoteRequest, TimedOut, hand_over};
use nextmail_oneshot::Failure;

/// Longer than the supervisor waits before a restart.
const PATIENCE: Duration = Duration::from_secs(40);

pub fn list() -> Result<u8, Failure> {
    let mut table = ask(&RemoteRequest::ListTimeouts)?;
    table.sort_by_key(|row| row.address);
    let mut output = io::stdout().lock();
    for TimedOut { address, seconds_ago, count } in table {
        writeln!(output, "{address} timed out {seconds_ago} seconds ago; # recent timeouts: {count}")?;
    }
    Ok(0)
}

pub fn clear() -> Result<u8, Failure> {
    ask(&RemoteRequest::ClearTimeouts).map(|_| 0)
}

fn ask(request: &RemoteRequest) -> Result<Vec<TimedOut>, Failure> {
    let root = nextmail_oneshot::enter_root()?;
    match Link::connect(layout::REMOTE_SOCKET, PATIENCE)
        .and_then(|mut link| hand_over(&mut link, request, &mut NoContent))
    {
        // Nothing is running, and the table is kept only in memory.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            Ok(Vec::new())
        }
        answer => answer.map_err(|error| {
            Failure::temporary(format_args!(
                "cannot ask {}: {error}",
                root.join(layout::REMOTE_SOCKET).display()
            ))
        }),
    }
}
