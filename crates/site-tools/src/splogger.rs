//! `splogger`.

use std::ffi::CString;
use std::io::{self, BufRead, Read};

use nextmail_mail::printable_ascii;
use nextmail_oneshot::Failure;
use nextmail_system::clock;
use nextmail_system::syslog::{self, Priority};

const MAIL_FACILITY: u8 = 2;
const LAST_FACILITY: u8 = 23;

/// Longer lines go in pieces, since many syslog daemons cut a record at 1024 bytes.
const PIECE_BYTES: u64 = 799;

pub fn run() -> Result<u8, Failure> {
    let mut arguments = std::env::args_os().skip(1);
    let tag = arguments.next().unwrap_or("splogger".into());
    let facility = arguments.next().map_or(MAIL_FACILITY, |given| {
        let number = given.to_str().and_then(|digits| digits.parse().ok());
        // Stopping here would take the log from a running mail system.
        number.filter(|&number| number <= LAST_FACILITY).unwrap_or_else(|| {
            nextmail_system::log::warning(format_args!(
                "the facility {given:?} is not a number from 0 to {LAST_FACILITY}; using {MAIL_FACILITY}, for mail"
            ));
            MAIL_FACILITY
        })
    });
    syslog::open(CString::new(tag.into_encoded_bytes()).map_err(Failure::permanent)?, facility);

    let (mut input, mut piece) = (io::stdin().lock(), Vec::new());
    // The stamp and priority of a line that has more to come.
    let mut unfinished = None;
    while input.by_ref().take(PIECE_BYTES).read_until(b'\n', &mut piece)? > 0 {
        let ends_line = piece.pop_if(|last| *last == b'\n').is_some();
        let joint = if unfinished.is_some() { b"+" } else { b" " };
        let (stamp, priority) = unfinished.take().unwrap_or_else(|| (stamp(), priority(&piece)));
        if !piece.is_empty() {
            let text = printable_ascii(&piece, '?');
            piece.clear();
            syslog::write(priority, &stamp.bytes().chain(*joint).chain(text.bytes()).collect::<Vec<_>>());
        }
        unfinished = (!ends_line).then_some((stamp, priority));
    }
    Ok(0)
}

fn stamp() -> String {
    let now = clock::since_epoch();
    format!("{}.{:06}", now.as_secs(), now.subsec_micros())
}

fn priority(line: &[u8]) -> Priority {
    match line {
        _ if line.starts_with(b"alert:") => Priority::Alert,
        _ if line.starts_with(b"warning:") => Priority::Warning,
        _ => Priority::Info,
    }
}
