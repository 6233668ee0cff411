//! The limits on deliveries that more than one program reads.

use std::time::Duration;

use crate::Control;

/// For all the programs of one local delivery.
pub fn local_time(control: &mut Control) -> Duration {
    control.timeout("timeoutlocal", 1200)
}

/// Deliveries at once to one domain, and connections to one host.
pub fn per_host(control: &mut Control) -> usize {
    control.number("concurrencyhost", 20).clamp(1, 10_000) as usize
}
