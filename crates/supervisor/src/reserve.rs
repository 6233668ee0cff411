//! Room set aside so that NextMail can start on a full disk, where XFS refuses even a socket.

use std::fs::File;
use std::io::{self, Read};

use nextmail_system::disk;

const PATH: &str = "run/reserve";
const BYTES: u64 = 2 << 20;

/// Does `work`. If the disk is full, gives up the reserve and does it again.
pub fn lend_to<T>(work: impl Fn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let done = match work() {
        Err(error) if error.downcast_ref().is_some_and(disk::is_full) && File::create(PATH).is_ok() => work(),
        done => done,
    };
    // What does not fit now is taken at a later start.
    let _ = refill();
    done
}

fn refill() -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(PATH)?;
    let missing = BYTES.saturating_sub(file.metadata()?.len());
    io::copy(&mut io::repeat(0).take(missing), &mut file)?;
    file.sync_data()
}
