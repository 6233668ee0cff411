//! Whose turn it is. Each local address and remote domain has a lane, and lanes that are likely to
//! hang together, such as those of one home, form a group. None can keep the others waiting:
//!
//! - A lane starts with a small window of deliveries at once, which grows with each answer and
//!   halves with each deferral.
//! - A group may have half the slots.
//! - The last quarter of the slots is only for groups that have nothing running, and the last
//!   eighth only for their fresh mail.
//!
//! A burst for one mailbox is delivered in batches, which share their syncs: after a lone message
//! has gone at once, its lane rests for a moment, unless a full batch gathers first.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bstr::BString;

const FIRST_WINDOW: usize = 2;
const MOST_FOLLOWERS: usize = 31;

/// Retries go first at every this-many-th turn, so that steady fresh mail cannot starve them.
const RETRY_TURN: u64 = 4;

pub struct Lanes<Job> {
    limit: usize,
    widest_window: usize,
    lanes: HashMap<BString, Lane<Job>>,
    /// Those with a job running.
    groups: HashMap<BString, Group>,
    /// For each [`Line`], the lanes that stand in it, by ticket.
    lines: [BTreeMap<u64, BString>; 4],
    tickets: u64,
    turns: u64,
    pub running: usize,
    pub waiting_retries: usize,
}

struct Lane<Job> {
    group: BString,
    fresh: VecDeque<Job>,
    retries: VecDeque<Job>,
    running: usize,
    window: usize,
    turns: u64,
    places: [Place; 4],
    /// The worst that any job has done while the lane has lasted.
    worst: Option<Done>,
    is_resting: bool,
}

#[derive(Default)]
struct Group {
    running: usize,
    /// Lanes whose turn came while the group had all the slots that it may.
    passed_over: VecDeque<(BString, Line)>,
}

/// How a job went, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Done {
    /// It only wrote a file, so others like it may share a slot.
    Stored,
    Answered,
    Deferred,
}

/// A lane with nothing running stands in a `First` line as well as in the other.
#[derive(Clone, Copy, PartialEq)]
enum Line {
    FirstFresh,
    Fresh,
    FirstRetry,
    Retry,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Out,
    Ticket(u64),
    PassedOver,
}

impl<Job> Lane<Job> {
    fn belongs_in(&self, line: Line) -> bool {
        let may_start = self.running < self.window && (!self.is_resting || self.fresh.len() > MOST_FOLLOWERS);
        let has_job = match line {
            Line::FirstFresh | Line::Fresh => !self.fresh.is_empty(),
            Line::FirstRetry | Line::Retry => self.fresh.is_empty() && !self.retries.is_empty(),
        };
        may_start && has_job && (self.running == 0 || matches!(line, Line::Fresh | Line::Retry))
    }
}

impl<Job> Lanes<Job> {
    pub fn new(limit: usize, widest_window: usize) -> Self {
        let (lanes, groups, lines) = Default::default();
        Self {
            limit,
            widest_window,
            lanes,
            groups,
            lines,
            tickets: 0,
            turns: 0,
            running: 0,
            waiting_retries: 0,
        }
    }

    pub fn push(&mut self, key: &BString, group: &BString, job: Job, is_fresh: bool) {
        let lane = self.lanes.entry(key.clone()).or_insert_with(|| Lane {
            group: group.clone(),
            fresh: VecDeque::new(),
            retries: VecDeque::new(),
            running: 0,
            window: FIRST_WINDOW.min(self.widest_window),
            turns: 0,
            places: Default::default(),
            worst: None,
            is_resting: false,
        });
        if is_fresh { &mut lane.fresh } else { &mut lane.retries }.push_back(job);
        self.waiting_retries += usize::from(!is_fresh);
        self.line_up(key);
    }

    pub fn waiting_in(&self, key: &BString, is_fresh: bool) -> usize {
        self.lanes.get(key).map_or(0, |lane| if is_fresh { lane.fresh.len() } else { lane.retries.len() })
    }

    /// False if [`Self::pop`] is sure to give nothing.
    pub fn may_have_work(&self) -> bool {
        self.open_lines().0.iter().any(|&line| !self.lines[line as usize].is_empty())
    }

    /// The next job to start, which holds a slot until [`Self::finish`].
    pub fn pop(&mut self) -> Option<Job> {
        let (lines, most_in_group) = self.open_lines();
        for &line in lines {
            while let Some((_, key)) = self.lines[line as usize].pop_first() {
                let lane = self.lanes.get_mut(&key).expect("a lane leaves the lines before it is removed");
                let group = self.groups.entry(lane.group.clone()).or_default();
                if group.running >= most_in_group {
                    lane.places[line as usize] = Place::PassedOver;
                    group.passed_over.push_back((key, line));
                    continue;
                }
                lane.places[line as usize] = Place::Out;
                lane.turns += 1;
                let is_retry = lane.fresh.is_empty()
                    || lane.turns.is_multiple_of(RETRY_TURN) && !lane.retries.is_empty();
                let job = if is_retry { lane.retries.pop_front() } else { lane.fresh.pop_front() };
                lane.running += 1;
                group.running += 1;
                self.running += 1;
                self.waiting_retries -= usize::from(is_retry);
                self.turns += 1;
                self.line_up(&key);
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
        self.line_up(key);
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
        changed.iter().for_each(|key| self.line_up(key));
        chosen
    }

    pub fn end_rest(&mut self, key: &BString) {
        self.lanes.get_mut(key).expect("a lane lasts while it rests").is_resting = false;
        self.line_up(key);
    }

    pub fn finish(&mut self, key: &BString, done: Done) {
        let lane = self.lanes.get_mut(key).expect("a lane lasts while it has a job running");
        lane.worst = lane.worst.max(Some(done));
        lane.running -= 1;
        self.running -= 1;
        lane.window = if done == Done::Deferred { lane.window / 2 } else { lane.window + 1 }
            .clamp(1, self.widest_window);
        let (name, mut group) = self.groups.remove_entry(&lane.group).expect("so does its group");
        group.running -= 1;
        // The group has one slot to give; or it is idle, and is forgotten.
        while let Some((passed, line)) = group.passed_over.pop_front() {
            let Some(lane) =
                self.lanes.get_mut(&passed).filter(|lane| lane.places[line as usize] == Place::PassedOver)
            else {
                continue;
            };
            lane.places[line as usize] = Place::Out;
            let takes_the_slot = lane.belongs_in(line) && matches!(line, Line::Fresh | Line::Retry);
            self.line_up(&passed);
            if takes_the_slot && group.running > 0 {
                break;
            }
        }
        if group.running > 0 {
            self.groups.insert(name, group);
        }
        self.line_up(key);
    }

    /// In order, and how many slots a group may have.
    fn open_lines(&self) -> (&'static [Line], usize) {
        use Line::{FirstFresh, FirstRetry, Fresh, Retry};
        let is_retry_turn = self.turns % RETRY_TURN == RETRY_TURN - 1;
        let all_but = |share| (self.limit - self.limit.div_ceil(share)).max(1);
        match self.running {
            running if running >= self.limit => (&[], 0),
            running if running >= all_but(8) => (&[FirstFresh], 1),
            running if running >= all_but(4) => {
                (if is_retry_turn { &[FirstRetry, FirstFresh] } else { &[FirstFresh, FirstRetry] }, 1)
            }
            _ if is_retry_turn => (&[Retry, FirstFresh, Fresh], self.limit.div_ceil(2)),
            _ => (&[FirstFresh, Fresh, Retry], self.limit.div_ceil(2)),
        }
    }

    /// After any change to a lane.
    fn line_up(&mut self, key: &BString) {
        let Some(lane) = self.lanes.get_mut(key) else { return };
        for line in [Line::FirstFresh, Line::Fresh, Line::FirstRetry, Line::Retry] {
            match (lane.places[line as usize], lane.belongs_in(line)) {
                (Place::Out, true) => {
                    self.tickets += 1;
                    lane.places[line as usize] = Place::Ticket(self.tickets);
                    self.lines[line as usize].insert(self.tickets, key.clone());
                }
                (Place::Ticket(ticket), false) => {
                    lane.places[line as usize] = Place::Out;
                    self.lines[line as usize].remove(&ticket);
                }
                _ => {}
            }
        }
        if lane.running == 0 && !lane.is_resting && lane.fresh.is_empty() && lane.retries.is_empty() {
            self.lanes.remove(key);
        }
    }
}

#[cfg(test)]
mod tests;
