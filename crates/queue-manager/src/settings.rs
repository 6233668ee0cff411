//! The control files that `queue-manager` reads when it starts.

use std::time::Duration;

use nextmail_bounce::BounceSettings;
use nextmail_control::{Control, Settings, delivery_limits};

/// The most deliveries at once in a channel, as in the most widely patched qmail.
const MOST_CONCURRENT: u64 = 509;

pub struct ManagerSettings {
    /// By channel.
    pub(crate) concurrency: [usize; 2],
    pub(crate) per_host: usize,
    pub(crate) lifetime: u64,
    pub(crate) local_time_limit: Duration,
    pub(crate) bounces: BounceSettings,
}

impl Settings for ManagerSettings {
    fn read(control: &mut Control) -> Self {
        let mut limit = |name, default| control.number(name, default).min(MOST_CONCURRENT) as usize;
        Self {
            concurrency: [limit("concurrencylocal", 10), limit("concurrencyremote", 20)],
            per_host: delivery_limits::per_host(control).min(MOST_CONCURRENT as usize),
            lifetime: control.number("queuelifetime", 604_800),
            local_time_limit: delivery_limits::local_time(control),
            bounces: BounceSettings::read(control),
        }
    }
}
