//! Leaving alone the destinations and addresses that have just failed.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bstr::BString;
use nextmail_ipc::delivery::TimedOut;
use nextmail_mail::Outcome;
use parking_lot::Mutex;

/// A destination rests after this many failed attempts in a row, for twice as long each time.
const FAILURES_BEFORE_REST: u32 = 3;
const FIRST_REST: Duration = Duration::from_secs(20);
const LONGEST_REST: Duration = Duration::from_secs(320);

/// As in qmail: an address that times out twice, this far apart, is skipped for that long.
const TIMEOUTS_APART: Duration = Duration::from_secs(120);
const MOST_TIMEOUTS_COUNTED: u8 = 10;
const SKIPPED_FOR: Duration = Duration::from_secs(64 * 60);

const MOST_REMEMBERED: usize = 20_000;

#[derive(Default)]
pub struct BackOff(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    retry_round: u64,
    destinations: HashMap<BString, Trouble>,
    addresses: HashMap<SocketAddr, Timeouts>,
}

struct Timeouts {
    last: Instant,
    /// Those that come close together count as one.
    count: u8,
    last_counted: Instant,
}

struct Trouble {
    failures: u32,
    rest: Duration,
    resting_until: Instant,
    last: Outcome,
}

impl BackOff {
    /// The outcome to give without trying, if the destination is resting.
    pub fn resting(&self, destination: &BString, retry_round: u64) -> Option<Outcome> {
        let mut memory = self.0.lock();
        let is_overfull = memory.destinations.len() + memory.addresses.len() > MOST_REMEMBERED;
        if memory.retry_round != retry_round || is_overfull {
            *memory = Memory { retry_round, ..Memory::default() };
        }
        let trouble =
            memory.destinations.get(destination).filter(|trouble| Instant::now() < trouble.resting_until)?;
        let mut outcome = trouble.last.clone();
        outcome.text.splice(..0, *b"Not tried, since the last attempts failed:\n");
        Some(outcome)
    }

    pub fn reached(&self, destination: &BString) {
        self.0.lock().destinations.remove(destination);
    }

    /// No host of the destination would take a message.
    pub fn unreachable(&self, destination: BString, outcome: &Outcome) {
        let (mut memory, now) = (self.0.lock(), Instant::now());
        let fresh = || Trouble { failures: 0, rest: FIRST_REST, resting_until: now, last: outcome.clone() };
        let trouble = memory.destinations.entry(destination).or_insert_with(fresh);
        // Attempts that were already running when the rest began do not lengthen it.
        if now >= trouble.resting_until {
            trouble.failures += 1;
            trouble.last = outcome.clone();
            if trouble.failures >= FAILURES_BEFORE_REST {
                trouble.resting_until = now + trouble.rest;
                trouble.rest = (trouble.rest * 2).min(LONGEST_REST);
            }
        }
    }

    pub fn is_skipped(&self, address: SocketAddr) -> bool {
        let is_skipped = |timeouts: &Timeouts| timeouts.count >= 2 && timeouts.last.elapsed() < SKIPPED_FOR;
        self.0.lock().addresses.get(&address).is_some_and(is_skipped)
    }

    pub fn dialled(&self, address: SocketAddr, has_timed_out: bool) {
        let (addresses, now) = (&mut self.0.lock().addresses, Instant::now());
        if !has_timed_out {
            addresses.remove(&address);
            return;
        }
        let timeouts =
            addresses.entry(address).or_insert(Timeouts { last: now, count: 1, last_counted: now });
        timeouts.last = now;
        if now - timeouts.last_counted >= TIMEOUTS_APART {
            timeouts.count = (timeouts.count + 1).min(MOST_TIMEOUTS_COUNTED);
            timeouts.last_counted = now;
        }
    }

    pub fn timeouts(&self) -> Vec<TimedOut> {
        let row = |(address, timeouts): (&SocketAddr, &Timeouts)| TimedOut {
            address: address.ip(),
            seconds_ago: timeouts.last.elapsed().as_secs(),
            count: timeouts.count,
        };
        self.0.lock().addresses.iter().map(row).collect()
    }

    /// Ends the rests too, or a cleared address would still not be tried.
    pub fn clear(&self) {
        let mut memory = self.0.lock();
        memory.addresses.clear();
        memory.destinations.clear();
    }
}
