//! `qmail-qstat`.

use std::io::{self, Write};

use nextmail_oneshot::Failure;

use crate::queue;

pub fn run() -> Result<u8, Failure> {
    let (mut all, mut unrouted) = (0u64, 0u64);
    for (_, loaded) in queue::messages()? {
        all += 1;
        unrouted += u64::from(loaded.is_ok_and(|(_, progress)| !queue::is_routed(&progress)));
    }
    writeln!(
        io::stdout(),
        "messages in queue: {all}\nmessages in queue but not yet preprocessed: {unrouted}"
    )?;
    Ok(0)
}
