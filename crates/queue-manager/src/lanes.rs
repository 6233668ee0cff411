//! Whose turn it is. Each destination has a lane, and no lane can keep the others waiting.
//!
//! A lane starts with a small window of deliveries at once, which grows with each answer and halves
//! with each deferral; so one that hangs holds few slots. The last quarter of the slots is kept
//! for fresh mail in lanes that have nothing running.
//!
//! A burst for one mailbox is delivered in groups, which share their syncs: after a lone message
//! has gone at once, its lane rests for a moment, unless a full group gathers first.

use std::collections::{HashMap, VecDeque};

use bstr::BString;

const FIRST_WINDOW: usize = 2;
const MOST_FOLLOWERS: usize = 31;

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
    /// The worst that any job has done while the lane has lasted.
    worst: Option<Done>,
    is_resting: bool,
}

/// How a job went, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Done {
    /// It only wrote a file, so others like it may share a slot.
    Stored,
    Answered,
    Deferred,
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
            _ if self.is_resting && self.fresh.len() <= MOST_FOLLOWERS => None,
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
            worst: None,
            is_resting: false,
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

    /// Jobs to share the slot of one just popped, if the lane has done nothing but store files.
    /// If that empties the lane, it rests, and gathers what comes next: true then.
    pub fn pop_followers(&mut self, key: &BString, is_alike: impl Fn(&Job) -> bool) -> (Vec<Job>, bool) {
        let lane = self.lanes.get_mut(key).expect("a lane lasts while it has a job running");
        let most = if lane.worst == Some(Done::Stored) { MOST_FOLLOWERS } else { 0 };
        let followers =
            std::iter::from_fn(|| lane.fresh.pop_front_if(|job| is_alike(job))).take(most).collect();
        let begins_rest = !lane.is_resting && lane.fresh.is_empty() && lane.worst <= Some(Done::Stored);
        lane.is_resting |= begins_rest;
        (followers, begins_rest)
    }

    /// Takes out waiting jobs, wherever they stand.
    pub fn withdraw(&mut self, is_chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
        let (mut chosen, mut changed) = (Vec::new(), Vec::new());
        for (key, lane) in &mut self.lanes {
            let (chosen_before, retries_before) = (chosen.len(), lane.retries.len());
            for waiting in [&mut lane.fresh, &mut lane.retries] {
                let (taken, kept): (VecDeque<_>, _) = waiting.drain(..).partition(&is_chosen);
                chosen.extend(taken);
                *waiting = kept;
            }
            self.waiting_retries -= retries_before - lane.retries.len();
            changed.extend((chosen.len() > chosen_before).then(|| key.clone()));
        }
        changed.into_iter().for_each(|key| self.list(key));
        chosen
    }

    pub fn end_rest(&mut self, key: BString) {
        self.lanes.get_mut(&key).expect("a lane lasts while it rests").is_resting = false;
        self.list(key);
    }

    pub fn finish(&mut self, key: BString, done: Done) {
        let lane = self.lanes.get_mut(&key).expect("a lane lasts while it has a job running");
        lane.worst = lane.worst.max(Some(done));
        lane.running -= 1;
        self.running -= 1;
        lane.window = if done == Done::Deferred { lane.window / 2 } else { lane.window + 1 }
            .clamp(1, self.widest_window);
        self.list(key);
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

    /// After any change to a lane.
    fn list(&mut self, key: BString) {
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        match lane.rank() {
            Some(rank) if !std::mem::replace(&mut lane.listed[rank as usize], true) => {
                self.ready[rank as usize].push_back(key)
            }
            None if lane.running == 0 && !lane.is_resting => _ = self.lanes.remove(&key),
            _ => {}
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
            lanes.finish("busy".into(), Done::Answered);
        }
        start_all(&mut lanes);
        assert_eq!(lanes.running, 15);
        fill(&mut lanes, "other", 1, true);
        assert_eq!(start_all(&mut lanes), ["other"]);
        (0..15).for_each(|_| lanes.finish("busy".into(), Done::Deferred));
        assert_eq!(start_all(&mut lanes), ["busy"]);
    }

    #[test]
    fn fresh_mail_goes_first_without_starving_retries() {
        let mut lanes = Lanes::new(1, 1);
        fill(&mut lanes, "old", 100, false);
        fill(&mut lanes, "new", 100, true);
        let mut next = || lanes.pop().inspect(|&key| lanes.finish(key.into(), Done::Answered)).unwrap();
        assert_eq!([next(), next(), next(), next(), next()], ["new", "new", "new", "old", "new"]);
    }

    #[test]
    fn jobs_share_a_slot_only_in_a_lane_that_has_done_nothing_but_store() {
        let (mut lanes, key) = (Lanes::new(1, 1), BString::from("box"));
        fill(&mut lanes, "box", 100, true);
        let counts = [Done::Stored, Done::Answered, Done::Stored, Done::Stored].map(|done| {
            lanes.pop();
            let followers = lanes.pop_followers(&key, |_| true).0.len();
            lanes.finish(key.clone(), done);
            followers
        });
        assert_eq!(counts, [0, MOST_FOLLOWERS, 0, 0]);
    }

    #[test]
    fn a_resting_lane_gathers_jobs_and_is_forgotten_afterwards() {
        let (mut lanes, key) = (Lanes::new(10, 10), BString::from("box"));
        let deliver = |lanes: &mut Lanes<_>| {
            lanes.pop()?;
            let (followers, begins_rest) = lanes.pop_followers(&key, |_| true);
            lanes.finish(key.clone(), Done::Stored);
            Some((followers.len(), begins_rest))
        };
        fill(&mut lanes, "box", 1, true);
        assert_eq!(deliver(&mut lanes), Some((0, true)));
        fill(&mut lanes, "box", 5, true);
        assert_eq!(deliver(&mut lanes), None);
        lanes.end_rest(key.clone());
        assert_eq!(deliver(&mut lanes), Some((4, true)));
        lanes.end_rest(key.clone());
        assert!(lanes.lanes.is_empty());
    }

    #[test]
    fn a_limit_of_zero_holds_the_mail() {
        let mut lanes = Lanes::new(0, 1);
        fill(&mut lanes, "any", 1, true);
        assert_eq!(lanes.pop(), None);
    }
}
