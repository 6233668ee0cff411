//! Dates as qmail writes them, always in UTC.

use std::fmt::Display;

use jiff::Timestamp;

fn timestamp(unix_seconds: u64) -> Timestamp {
    i64::try_from(unix_seconds)
        .ok()
        .and_then(|seconds| Timestamp::from_second(seconds).ok())
        .unwrap_or(Timestamp::MAX)
}

/// `2 Jan 2027 07:21:45 -0000`, for headers.
pub fn header(unix_seconds: u64) -> impl Display {
    timestamp(unix_seconds).strftime("%-d %b %Y %H:%M:%S -0000")
}

/// `Sat Jan 02 07:21:45 2027`, for the line that opens a message in an mbox.
pub fn mbox(unix_seconds: u64) -> impl Display {
    timestamp(unix_seconds).strftime("%a %b %d %H:%M:%S %Y")
}

/// `2027-01-02T07:21:45Z`, for people and scripts.
pub fn iso(unix_seconds: u64) -> impl Display {
    timestamp(unix_seconds)
}
