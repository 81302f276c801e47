//! Runs the server's own rules on playbooks whose true worth is known. With `--nocapture`, each
//! test prints its figures.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;

use super::{Arm, Candidate, Entry, Record, Score, Shares, Trial, Verdict, review_period};

const SIMULATIONS: u64 = 1000;
const ALLOWED: usize = 50;
const BEST: Arm = Arm(2);

/// What becomes of one run.
#[derive(Clone, Copy)]
struct Fate {
    reward: f64,
    tokens: f64,
    /// Its reward comes after this many more runs have begun, if ever.
    delay: Option<i64>,
}

fn prompt(rng: &mut Rng, success_rate: f64) -> Fate {
    Fate {
        reward: f64::from(rng.f64() < success_rate),
        tokens: 500.0 + 1000.0 * rng.f64(),
        delay: Some(0),
    }
}

/// A third of the rewards never come, and the others up to 100 runs late.
fn tardy(rng: &mut Rng, success_rate: f64) -> Fate {
    Fate {
        delay: (rng.u8(0..3) > 0).then(|| rng.i64(0..=100)),
        ..prompt(rng, success_rate)
    }
}

fn cheaper(fate: Fate, arm: Arm) -> Fate {
    let tokens = fate.tokens * if arm == BEST { 0.7 } else { 1.0 };
    Fate { tokens, ..fate }
}

struct Task {
    rng: Rng,
    trial: Trial,
    entries: Vec<Entry>,
    shares: Rc<Shares>,
    /// The rewards that are on their way, by the run after which they come.
    pending: BTreeMap<i64, Vec<(usize, Fate)>>,
    rewards: i64,
    unreviewed: i64,
}

impl Task {
    fn new(seed: u64, candidates: i64) -> Self {
        let candidate = |number| Candidate {
            arm: Arm(number),
            number,
            first_entry: 0,
        };
        let trial = Trial {
            candidates: (1..=candidates).map(candidate).collect(),
            ..Trial::default()
        };
        Self {
            rng: Rng::with_seed(seed),
            shares: Rc::new(trial.shares(&Record::new(&[]))),
            trial,
            entries: Vec::new(),
            pending: BTreeMap::new(),
            rewards: 0,
            unreviewed: 0,
        }
    }

    /// Goes on until the incumbent changes, and returns after how many runs it did, if it did.
    fn run(&mut self, limit: usize, world: impl Fn(&mut Rng, Arm, i64) -> Fate) -> Option<usize> {
        let incumbent = self.trial.incumbent;
        (1..=limit).find(|_| {
            self.one_run(&world);
            self.trial.incumbent != incumbent
        })
    }

    fn one_run(&mut self, world: impl Fn(&mut Rng, Arm, i64) -> Fate) {
        let number = self.entries.len() as i64;
        let arm = self.shares.choose(self.rng.f64());
        let fate = world(&mut self.rng, arm, number);
        if let Some(delay) = fate.delay {
            let due = self.pending.entry(number + delay).or_default();
            due.push((self.entries.len(), fate));
        }
        self.entries.push(Entry {
            number,
            arm,
            shares: Rc::clone(&self.shares),
            score: None,
        });
        self.count_event();

        for (position, fate) in self.pending.remove(&number).unwrap_or_default() {
            self.rewards += 1;
            self.entries[position].score = Some(Score {
                reward: fate.reward,
                cost_usd: Some(0.0),
                tokens: fate.tokens,
                order: self.rewards,
                delay: number - position as i64,
            });
            self.count_event();
        }
    }

    fn count_event(&mut self) {
        self.unreviewed += 1;
        if self.unreviewed < review_period(self.entries.len() as i64) {
            return;
        }
        self.unreviewed = 0;
        let record = Record::new(&self.entries);
        while let Some(verdict) = self.trial.review(&record) {
            carry_out(verdict, &mut self.trial);
        }
        self.shares = Rc::new(self.trial.shares(&record));
    }

    fn share_of_latest(&self, count: usize, arm: Arm) -> f64 {
        let latest = self.entries.iter().rev().take(count);
        latest.filter(|entry| entry.arm == arm).count() as f64 / count as f64
    }
}

fn carry_out(verdict: Verdict, trial: &mut Trial) {
    let leaves = match verdict {
        Verdict::Better(arm) | Verdict::Cheaper(arm) => {
            trial.fallback = Some(trial.incumbent);
            trial.incumbent = arm;
            trial.was_promoted_for_cost = verdict == Verdict::Cheaper(arm);
            arm
        }
        Verdict::Worse(arm) | Verdict::Inconclusive(arm) => arm,
        Verdict::RewardRegressed | Verdict::CostRegressed => {
            trial.incumbent = trial.fallback.take().unwrap();
            return;
        }
    };
    trial.candidates.retain(|candidate| candidate.arm != leaves);
}

/// Returns the number of simulations in which the event came, and prints when it did.
fn count(what: &str, simulate: impl Fn(u64) -> Option<usize>) -> usize {
    let mut times: Vec<usize> = (0..SIMULATIONS).filter_map(simulate).collect();
    times.sort_unstable();
    let median = times.get(times.len() / 2);
    let slow = times.get(times.len() * 19 / 20);
    let found = times.len();
    println!("{what}: {found} of {SIMULATIONS}, after {median:?} runs, or {slow:?} for 95%");
    found
}

fn promotions(what: &str, runs: usize, world: impl Fn(&mut Rng, Arm, i64) -> Fate) -> usize {
    count(what, |seed| Task::new(seed, 3).run(runs, &world))
}

/// Counts the simulations in which the first to be promoted is [`BEST`].
fn wins(what: &str, runs: usize, world: impl Fn(&mut Rng, Arm, i64) -> Fate) -> usize {
    count(what, |seed| {
        let mut task = Task::new(seed, 3);
        task.run(runs, &world)
            .filter(|_| task.trial.incumbent == BEST)
    })
}

fn thirty_points_up(arm: Arm) -> f64 {
    if arm == BEST { 0.65 } else { 0.35 }
}

/// A task whose promoted playbook has served well for a while.
fn settled(seed: u64) -> Task {
    let world = |rng: &mut Rng, arm, _| prompt(rng, if arm == BEST { 0.8 } else { 0.5 });
    let mut task = Task::new(seed, 3);
    while task.trial.incumbent != BEST {
        task.run(2000, world).unwrap();
    }
    assert_eq!(task.run(300, world), None);
    task
}

#[test]
fn equal_playbooks_are_seldom_promoted() {
    assert!(promotions("equal", 2000, |rng, _, _| prompt(rng, 0.5)) <= ALLOWED);
    let eight = |seed| Task::new(seed, 8).run(1000, |rng, _, _| prompt(rng, 0.9));
    assert!(count("eight equal", eight) <= ALLOWED);
}

#[test]
fn neither_drift_nor_outliers_promote_an_equal_playbook() {
    let drifting = |rng: &mut Rng, _, run| prompt(rng, if run / 150 % 2 == 0 { 0.2 } else { 0.8 });
    assert!(promotions("equal, drifting", 1000, drifting) <= ALLOWED);

    let heavy_tailed = |rng: &mut Rng, _, _| Fate {
        reward: -1000.0 + 1.0 / rng.f64(),
        ..prompt(rng, 0.0)
    };
    assert!(promotions("equal, heavy tails", 1000, heavy_tailed) <= ALLOWED);
}

#[test]
fn the_best_of_three_is_promoted_within_500_runs() {
    let world = |rng: &mut Rng, arm, _| prompt(rng, thirty_points_up(arm));
    assert!(wins("30 points better", 500, world) >= 950);

    let in_percent = |rng: &mut Rng, arm, run| {
        let fate = world(rng, arm, run);
        let reward = 100.0 * fate.reward - 500.0;
        Fate { reward, ..fate }
    };
    assert!(wins("the same on another scale", 500, in_percent) >= 950);
}

#[test]
fn the_promising_candidate_gets_more_runs_than_the_others() {
    let mut best = 0.0;
    let mut other = 0.0;
    for seed in 0..100 {
        let mut task = Task::new(seed, 3);
        task.run(150, |rng, arm, _| prompt(rng, thirty_points_up(arm)));
        best += task.share_of_latest(50, BEST);
        other += task.share_of_latest(50, Arm(1));
    }
    assert!(best > 2.0 * other, "{best} against {other}");
}

#[test]
fn late_and_missing_rewards_only_delay_a_promotion() {
    assert!(promotions("equal, late or never", 1000, |rng, _, _| tardy(rng, 0.5)) <= ALLOWED);
    let world = |rng: &mut Rng, arm, _| tardy(rng, thirty_points_up(arm));
    assert!(wins("30 points better, late or never", 2000, world) >= 950);
}

#[test]
fn a_playbook_cannot_win_by_hiding_its_failures() {
    for (what, delay) in [("late", Some(200)), ("never", None)] {
        let world = |rng: &mut Rng, arm, _| match prompt(rng, 0.5) {
            fate if arm == BEST && fate.reward == 0.0 => Fate { delay, ..fate },
            fate => fate,
        };
        let what = format!("equal, with its failures scored {what}");
        assert!(promotions(&what, 1000, world) <= ALLOWED);
    }
}

#[test]
fn a_playbook_cannot_win_because_its_rival_s_successes_are_slow() {
    for (what, delay) in [("late", Some(200)), ("never", None)] {
        let world = |rng: &mut Rng, arm, _| match prompt(rng, 0.5) {
            fate if arm == Arm::PLAIN && fate.reward == 1.0 => Fate { delay, ..fate },
            fate => fate,
        };
        let what = format!("equal, with the plain successes scored {what}");
        assert!(promotions(&what, 1000, world) <= ALLOWED);
    }
}

#[test]
fn a_cheap_playbook_cannot_win_where_only_complaints_are_scored() {
    let world = |rng: &mut Rng, arm, _| {
        let fate = cheaper(prompt(rng, if arm == BEST { 0.4 } else { 0.9 }), arm);
        let delay = (fate.reward == 0.0).then_some(0);
        Fate { delay, ..fate }
    };
    assert_eq!(promotions("cheaper, with more complaints", 1500, world), 0);
}

#[test]
fn an_outlier_hides_neither_a_loss_nor_a_gain() {
    let with_outlier = |fate: Fate, run| match run {
        5 => Fate {
            reward: -100.0,
            ..fate
        },
        _ => fate,
    };
    let failing = |rng: &mut Rng, arm, run| {
        with_outlier(cheaper(prompt(rng, f64::from(arm != BEST)), arm), run)
    };
    assert_eq!(
        wins("cheaper and always failing, with an outlier", 1000, failing),
        0
    );
    let better = |rng: &mut Rng, arm, run| with_outlier(prompt(rng, thirty_points_up(arm)), run);
    assert!(wins("30 points better, with an outlier", 1500, better) >= 950);
}

#[test]
fn a_playbook_with_rare_disasters_does_not_win_on_its_other_runs() {
    let world = |rng: &mut Rng, arm, _| match prompt(rng, thirty_points_up(arm)) {
        fate if arm == BEST && rng.u8(0..12) == 0 => Fate {
            reward: -100.0,
            ..fate
        },
        fate => fate,
    };
    assert!(wins("30 points better, but for disasters", 1000, world) <= ALLOWED);
}

#[test]
fn a_better_playbook_whose_rewards_are_slower_still_wins() {
    let world = |rng: &mut Rng, arm, _| Fate {
        delay: Some(if arm == BEST { 100 } else { 0 }),
        ..prompt(rng, thirty_points_up(arm))
    };
    assert!(wins("30 points better, and slower", 2000, world) >= 950);
}

#[test]
fn a_cheaper_playbook_wins_only_at_the_same_reward() {
    let cheaper_at = |success_rate| {
        move |rng: &mut Rng, arm, _| {
            cheaper(
                prompt(rng, if arm == BEST { success_rate } else { 1.0 }),
                arm,
            )
        }
    };
    assert!(wins("cheaper, never failing", 1500, cheaper_at(1.0)) >= 950);
    assert!(promotions("cheaper, 6 points worse", 1500, cheaper_at(0.94)) <= ALLOWED);
}

#[test]
fn a_playbook_that_turns_bad_is_rolled_back() {
    let turned = |rng: &mut Rng, arm, _| prompt(rng, if arm == BEST { 0.2 } else { 0.5 });
    let rolled_back = count("turned bad", |seed| settled(seed).run(1000, turned));
    assert_eq!(rolled_back, SIMULATIONS as usize);
}

#[test]
fn a_playbook_whose_runs_are_no_longer_scored_is_rolled_back() {
    let crashing = |rng: &mut Rng, arm, _| Fate {
        delay: (arm != BEST).then_some(0),
        ..prompt(rng, 0.5)
    };
    let rolled_back = count("no more rewards", |seed| settled(seed).run(1000, crashing));
    assert_eq!(rolled_back, SIMULATIONS as usize);
}

#[test]
fn a_good_playbook_stays_when_tasks_get_harder_and_rewards_late() {
    let harder = |rng: &mut Rng, arm, _| tardy(rng, if arm == BEST { 0.4 } else { 0.2 });
    assert!(count("harder for all", |seed| settled(seed).run(1000, harder)) <= 5);
}

#[test]
fn a_tenth_of_the_runs_keep_checking() {
    let shares = (0..100).map(|seed| settled(seed).share_of_latest(200, Arm::PLAIN));
    let mean = shares.sum::<f64>() / 100.0;
    assert!((0.08..0.14).contains(&mean), "{mean}");
}
