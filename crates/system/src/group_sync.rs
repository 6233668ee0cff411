//! Group commit: one flush serves every thread that wrote before it began.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How many flushes may overlap.
pub const LANES: usize = 8;

/// A flush slower than this is not waited out: the next one starts beside it.
const PATIENCE: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct GroupSync {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Flushes are numbered from 1 as they start. This is the last number given.
    started: u64,
    newest_success: u64,
    failures: u64,
    /// When the flush in each lane began.
    lanes: [Option<Instant>; LANES],
}

impl GroupSync {
    /// Returns once a flush that began after this call has succeeded: `flush`, or another thread's.
    /// `flush` is given a lane below [`LANES`] that no running flush has.
    pub fn sync(&self, flush: impl FnOnce(usize) -> io::Result<()>) -> io::Result<()> {
        let mut state = self.state.lock();
        let (needed, failures) = (state.started + 1, state.failures);
        let lane = loop {
            // The kernel drops what it failed to write, so a later success would prove nothing.
            if state.failures != failures {
                return Err(io::Error::other("a shared flush to disk failed"));
            }
            if state.newest_success >= needed {
                return Ok(());
            }
            let free_lane = state.lanes.iter().position(Option::is_none);
            let turn = state.lanes.iter().flatten().max().map(|&began| began + PATIENCE);
            match (free_lane.filter(|_| state.started < needed), turn) {
                (Some(_), Some(turn)) if Instant::now() < turn => {
                    _ = self.changed.wait_until(&mut state, turn)
                }
                (Some(lane), _) => break lane,
                (None, _) => self.changed.wait(&mut state),
            }
        };
        state.started = needed;
        state.lanes[lane] = Some(Instant::now());
        let result = MutexGuard::unlocked(&mut state, || flush(lane));
        state.lanes[lane] = None;
        match result {
            Ok(()) => state.newest_success = state.newest_success.max(needed),
            Err(_) => state.failures += 1,
        }
        drop(state);
        self.changed.notify_all();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn every_write_is_covered_by_a_flush_that_began_after_it() {
        let group = GroupSync::default();
        let (written, durable, flushes) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
        let flush = |_| {
            let seen = written.load(SeqCst);
            thread::sleep(Duration::from_millis(1));
            durable.fetch_max(seen, SeqCst);
            flushes.fetch_add(1, SeqCst);
            Ok(())
        };
        thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| {
                    for _ in 0..50 {
                        let mine = written.fetch_add(1, SeqCst) + 1;
                        group.sync(flush).unwrap();
                        assert!(durable.load(SeqCst) >= mine);
                    }
                });
            }
        });
        assert!(flushes.load(SeqCst) < 16 * 50, "nothing was shared");
    }

    #[test]
    fn a_stuck_flush_holds_up_no_other() {
        let group = &GroupSync::default();
        let (began, has_begun) = mpsc::channel();
        let (release, released) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                group.sync(|_| {
                    began.send(()).unwrap();
                    released.recv().map_err(io::Error::other)
                })
            });
            has_begun.recv().unwrap();
            let mut used = None;
            let flush = |lane| {
                used = Some(lane);
                Ok(())
            };
            group.sync(flush).unwrap();
            assert_eq!(used, Some(1));
            release.send(()).unwrap();
        });
    }
}
