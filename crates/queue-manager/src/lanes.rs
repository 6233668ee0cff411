//! Whose turn it is. Each destination has a lane, and no lane can keep the others waiting.
//!
//! A lane starts with a small window of deliveries at once, which grows with each answer and halves
//! with each deferral; so one that hangs holds few slots. The last quarter of the slots is kept
//! for fresh mail in lanes that have nothing running.

use std::collections::{HashMap, VecDeque};

use bstr::BString;

const FIRST_WINDOW: usize = 2;

/// Retries go first at every this-many-th turn, so that steady fresh mail cannot starve them.
const RETRY_TURN: u64 = 4;

pub struct Lanes<Job> {
    limit: usize,
    widest_window: usize,
    lanes: HashMap<BString, Lane<Job>>,
    /// By rank, the lanes that had it when they were listed.
    ready: [VecDeque<BString>; 3],
    pub running: usize,
    pub waiting_retries: usize,
    turns: u64,
}

struct Lane<Job> {
    fresh: VecDeque<Job>,
    retries: VecDeque<Job>,
    running: usize,
    window: usize,
    turns: u64,
    listed: [bool; 3],
}

#[derive(Clone, Copy, PartialEq)]
enum Rank {
    FirstFresh,
    MoreFresh,
    Retry,
}

impl<Job> Lane<Job> {
    fn rank(&self) -> Option<Rank> {
        match (self.fresh.is_empty(), self.retries.is_empty()) {
            _ if self.running >= self.window => None,
            (false, _) if self.running == 0 => Some(Rank::FirstFresh),
            (false, _) => Some(Rank::MoreFresh),
            (true, false) => Some(Rank::Retry),
            (true, true) => None,
        }
    }
}

impl<Job> Lanes<Job> {
    pub fn new(limit: usize, widest_window: usize) -> Self {
        let (lanes, ready) = Default::default();
        Self { limit, widest_window, lanes, ready, running: 0, waiting_retries: 0, turns: 0 }
    }

    pub fn push(&mut self, key: BString, job: Job, is_fresh: bool) {
        let window = FIRST_WINDOW.min(self.widest_window);
        let (fresh, retries, listed) = Default::default();
        let lane = self.lanes.entry(key.clone()).or_insert(Lane {
            fresh,
            retries,
            running: 0,
            window,
            turns: 0,
            listed,
        });
        if is_fresh { &mut lane.fresh } else { &mut lane.retries }.push_back(job);
        self.waiting_retries += usize::from(!is_fresh);
        self.list(key);
    }

    /// False if [`Self::pop`] is sure to give nothing.
    pub fn may_have_work(&self) -> bool {
        self.open_ranks().iter().any(|&rank| !self.ready[rank as usize].is_empty())
    }

    /// The next job to start, which holds a slot until [`Self::finish`].
    pub fn pop(&mut self) -> Option<Job> {
        for &rank in self.open_ranks() {
            while let Some(key) = self.ready[rank as usize].pop_front() {
                let Some(lane) = self.lanes.get_mut(&key) else { continue };
                lane.listed[rank as usize] = false;
                if lane.rank() != Some(rank) {
                    continue;
                }
                lane.turns += 1;
                let is_retry =
                    rank == Rank::Retry || lane.turns % RETRY_TURN == 0 && !lane.retries.is_empty();
                let job = if is_retry { lane.retries.pop_front() } else { lane.fresh.pop_front() };
                lane.running += 1;
                self.running += 1;
                self.waiting_retries -= usize::from(is_retry);
                self.turns += 1;
                self.list(key);
                return job;
            }
        }
        None
    }

    pub fn finish(&mut self, key: BString, was_deferred: bool) {
        let lane = self.lanes.get_mut(&key).expect("a lane lasts while it has a job running");
        lane.running -= 1;
        self.running -= 1;
        lane.window =
            if was_deferred { lane.window / 2 } else { lane.window + 1 }.clamp(1, self.widest_window);
        if lane.running == 0 && lane.fresh.is_empty() && lane.retries.is_empty() {
            self.lanes.remove(&key);
        } else {
            self.list(key);
        }
    }

    fn open_ranks(&self) -> &'static [Rank] {
        let unreserved = (self.limit - self.limit.div_ceil(4)).max(1);
        match self.running {
            running if running >= self.limit => &[],
            running if running >= unreserved => &[Rank::FirstFresh],
            _ if self.turns % RETRY_TURN == RETRY_TURN - 1 => {
                &[Rank::Retry, Rank::FirstFresh, Rank::MoreFresh]
            }
            _ => &[Rank::FirstFresh, Rank::MoreFresh, Rank::Retry],
        }
    }

    fn list(&mut self, key: BString) {
        if let Some(lane) = self.lanes.get_mut(&key)
            && let Some(rank) = lane.rank()
            && !std::mem::replace(&mut lane.listed[rank as usize], true)
        {
            self.ready[rank as usize].push_back(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(lanes: &mut Lanes<&'static str>, key: &'static str, count: usize, is_fresh: bool) {
        (0..count).for_each(|_| lanes.push(key.into(), key, is_fresh));
    }

    fn start_all(lanes: &mut Lanes<&'static str>) -> Vec<&'static str> {
        std::iter::from_fn(|| lanes.pop()).collect()
    }

    #[test]
    fn a_lane_that_hangs_holds_two_slots() {
        let mut lanes = Lanes::new(10, 10);
        fill(&mut lanes, "hung", 100, true);
        assert_eq!(start_all(&mut lanes), ["hung"; 2]);
    }

    #[test]
    fn a_lane_that_answers_widens_but_leaves_slots_for_others() {
        let mut lanes = Lanes::new(20, 20);
        fill(&mut lanes, "busy", 1000, true);
        for _ in 0..50 {
            start_all(&mut lanes);
            lanes.finish("busy".into(), false);
        }
        start_all(&mut lanes);
        assert_eq!(lanes.running, 15);
        fill(&mut lanes, "other", 1, true);
        assert_eq!(start_all(&mut lanes), ["other"]);
        (0..15).for_each(|_| lanes.finish("busy".into(), true));
        assert_eq!(start_all(&mut lanes), ["busy"]);
    }

    #[test]
    fn fresh_mail_goes_first_without_starving_retries() {
        let mut lanes = Lanes::new(1, 1);
        fill(&mut lanes, "old", 100, false);
        fill(&mut lanes, "new", 100, true);
        let mut next = || lanes.pop().inspect(|&key| lanes.finish(key.into(), false)).unwrap();
        assert_eq!([next(), next(), next(), next(), next()], ["new", "new", "new", "old", "new"]);
    }

    #[test]
    fn a_limit_of_zero_holds_the_mail() {
        let mut lanes = Lanes::new(0, 1);
        fill(&mut lanes, "any", 1, true);
        assert_eq!(lanes.pop(), None);
    }
}
