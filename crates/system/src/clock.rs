//! The wall clock, as the queue counts it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Unix time in seconds.
pub fn now() -> u64 {
    since_epoch().as_secs()
}
