use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A job is the name of its lane, whose first letter is its group.
type Named = Lanes<&'static str>;

fn fill(lanes: &mut Named, key: &'static str, count: usize, is_fresh: bool) {
    (0..count).for_each(|_| lanes.push(&key.into(), &key[..1].into(), key, is_fresh));
}

fn start_all(lanes: &mut Named) -> Vec<&'static str> {
    std::iter::from_fn(|| lanes.pop()).collect()
}

/// Lets a lane answer until it is as wide as it can be, and leaves its jobs running.
fn widen(lanes: &mut Named, key: &'static str) {
    fill(lanes, key, 1000, true);
    for _ in 0..50 {
        start_all(lanes);
        lanes.finish(&key.into(), Done::Answered);
    }
    start_all(lanes);
}

#[test]
fn a_lane_that_hangs_at_once_holds_two_slots_and_no_other_in_its_group() {
    let mut lanes = Lanes::new(10, 10);
    fill(&mut lanes, "home-hung", 100, true);
    assert_eq!(start_all(&mut lanes), ["home-hung"; 2]);
    fill(&mut lanes, "home-sound", 1, true);
    assert_eq!(start_all(&mut lanes), ["home-sound"]);
}

#[test]
fn busy_groups_that_hang_leave_slots_for_fresh_mail_and_retries() {
    let mut lanes = Lanes::new(16, 16);
    widen(&mut lanes, "a");
    assert_eq!(lanes.running, 8);
    widen(&mut lanes, "b");
    assert_eq!(lanes.running, 12);
    ["r", "s", "t"].into_iter().for_each(|key| fill(&mut lanes, key, 5, false));
    assert_eq!(start_all(&mut lanes), ["r", "s"]);
    ["a2", "f1", "f2"].into_iter().for_each(|key| fill(&mut lanes, key, 1, true));
    assert_eq!(start_all(&mut lanes), ["f1"]);
    lanes.finish(&"f1".into(), Done::Answered);
    assert_eq!(start_all(&mut lanes), ["f2"]);
}

#[test]
fn deferrals_narrow_a_lane() {
    let mut lanes = Lanes::new(16, 16);
    widen(&mut lanes, "a");
    (0..8).for_each(|_| lanes.finish(&"a".into(), Done::Deferred));
    assert_eq!(start_all(&mut lanes), ["a"]);
}

#[test]
fn fresh_mail_goes_first_without_starving_retries() {
    let mut lanes = Lanes::new(1, 1);
    fill(&mut lanes, "old", 100, false);
    fill(&mut lanes, "new", 100, true);
    let mut next = || lanes.pop().inspect(|&key| lanes.finish(&key.into(), Done::Answered)).unwrap();
    assert_eq!([next(), next(), next(), next(), next()], ["new", "new", "new", "old", "new"]);
}

#[test]
fn jobs_share_a_slot_only_in_a_lane_that_has_done_nothing_but_store() {
    let (mut lanes, key) = (Lanes::new(1, 1), BString::from("box"));
    fill(&mut lanes, "box", 100, true);
    let counts = [Done::Stored, Done::Answered, Done::Stored, Done::Stored].map(|done| {
        lanes.pop();
        let followers = lanes.pop_followers(&key, |_| true).0.len();
        lanes.finish(&key, done);
        followers
    });
    assert_eq!(counts, [0, MOST_FOLLOWERS, 0, 0]);
}

#[test]
fn a_resting_lane_gathers_jobs_and_is_forgotten_afterwards() {
    let (mut lanes, key) = (Lanes::new(10, 10), BString::from("box"));
    let deliver = |lanes: &mut Named| {
        lanes.pop()?;
        let (followers, begins_rest) = lanes.pop_followers(&key, |_| true);
        lanes.finish(&key, Done::Stored);
        Some((followers.len(), begins_rest))
    };
    fill(&mut lanes, "box", 1, true);
    assert_eq!(deliver(&mut lanes), Some((0, true)));
    fill(&mut lanes, "box", 5, true);
    assert_eq!(deliver(&mut lanes), None);
    lanes.end_rest(&key);
    assert_eq!(deliver(&mut lanes), Some((4, true)));
    lanes.end_rest(&key);
    assert!(lanes.lanes.is_empty());
}

#[test]
fn a_limit_of_zero_holds_the_mail() {
    let mut lanes = Lanes::new(0, 1);
    fill(&mut lanes, "any", 1, true);
    assert_eq!(lanes.pop(), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn every_job_runs_within_the_limits_and_nothing_is_left(
        limit in 1..12usize,
        steps in prop::collection::vec((0..5u8, 0..100usize, any::<bool>()), 0..200),
    ) {
        const KEYS: [&str; 7] = ["a1", "a2", "a3", "a4", "b1", "b2", "c"];
        let (mut lanes, mut running, mut waiting) = (Lanes::new(limit, 4), Vec::<&str>::new(), 0);
        for (action, choice, flag) in steps {
            match action {
                0..3 => {
                    fill(&mut lanes, KEYS[choice % KEYS.len()], 1, flag);
                    waiting += 1;
                }
                3 if !running.is_empty() => {
                    let key = running.swap_remove(choice % running.len());
                    lanes.finish(&key.into(), if flag { Done::Answered } else { Done::Deferred });
                }
                _ if choice < 20 => waiting -= lanes.withdraw(|&key| key == KEYS[choice % KEYS.len()]).len(),
                _ => {}
            }
            let started = start_all(&mut lanes);
            waiting -= started.len();
            running.extend(started);
            prop_assert!(running.len() <= limit);
            prop_assert!(running.iter().filter(|key| key.starts_with('a')).count() <= limit.div_ceil(2));
        }
        while let Some(key) = running.pop() {
            lanes.finish(&key.into(), Done::Answered);
            let started = start_all(&mut lanes);
            waiting -= started.len();
            running.extend(started);
        }
        prop_assert_eq!((waiting, lanes.waiting_retries, lanes.lanes.len(), lanes.groups.len()), (0, 0, 0, 0));
    }
}
