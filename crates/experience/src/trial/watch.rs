//! Watches a promoted playbook against the arm that it has replaced.
//!
//! A regression can start at any time, and a long good past must not hide it. So the latest runs
//! are tested in windows of many lengths.

use std::iter::successors;

use super::evidence::{Evidence, Interval, Observation};
use super::record::{Arm, Entry, Record, Unscored};
use super::{Trial, Verdict, WATCHED_RUNS};

/// A wrong rollback costs only a gain, so it needs less proof than a promotion.
const ROLLBACK_RISK: f64 = 0.02;

/// Doubt only sends more runs to the fallback for a while.
const DOUBT_RISK: f64 = 0.4;

/// A fall of the incumbent's own rewards by this many standard errors raises doubt too.
const DOUBTFUL_FALL: f64 = 3.0;

const SHORTEST_WINDOW: usize = 16;

impl Trial {
    pub(super) fn regression(&self, record: &Record) -> Option<Verdict> {
        let fallback = self.fallback?;
        if self.earns_less(fallback, record, ROLLBACK_RISK) {
            return Some(Verdict::RewardRegressed);
        }
        if !self.was_promoted_for_cost {
            return None;
        }
        let observe = |entry: &Entry| {
            let cost = record.scaled_cost(entry.score?);
            entry.observe(self.incumbent, fallback, cost)
        };
        let costs: Vec<_> = watched(record).iter().filter_map(observe).collect();
        let costs_more = windows(&costs, ROLLBACK_RISK).any(|excess| excess.low > 0.0);
        costs_more.then_some(Verdict::CostRegressed)
    }

    pub(super) fn is_in_doubt(&self, fallback: Arm, record: &Record) -> bool {
        self.has_fallen(record) || self.earns_less(fallback, record, DOUBT_RISK)
    }

    /// A playbook that breaks its harness may get no rewards, and an app may score only what went
    /// wrong. So overdue runs count too, as failures and as successes.
    fn earns_less(&self, fallback: Arm, record: &Record, risk: f64) -> bool {
        let is_worse_on = |counts: &dyn Fn(&Entry) -> bool, unscored| {
            let entries = watched(record).iter().filter(|entry| counts(entry));
            let reward = |entry| record.scaled_reward(entry, unscored);
            let observe = |entry| Entry::observe(entry, self.incumbent, fallback, reward(entry));
            let rewards: Vec<_> = entries.filter_map(observe).collect();
            windows(&rewards, risk).any(|gain| gain.high < 0.0)
        };
        let due_before = due_before(record);
        let is_due = |entry: &Entry| entry.number < due_before;
        is_worse_on(&|entry| entry.score.is_some(), Unscored::Failed)
            || Unscored::EITHER
                .into_iter()
                .any(|unscored| is_worse_on(&is_due, unscored))
    }

    /// Nine runs in ten are the incumbent's, so its own rewards show a fall long before the few
    /// checking runs can. They cannot tell it from harder tasks, so they roll nothing back.
    fn has_fallen(&self, record: &Record) -> bool {
        let due_before = due_before(record);
        let is_own_and_due =
            |entry: &&Entry| entry.arm == self.incumbent && entry.number < due_before;
        let own = watched(record).iter().filter(is_own_and_due);
        let rewards: Vec<f64> = own
            .map(|entry| record.scaled_reward(entry, Unscored::Failed))
            .collect();

        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let overall = mean(&rewards);
        let squares: Vec<f64> = rewards
            .iter()
            .map(|each| (each - overall).powi(2))
            .collect();
        let variance = mean(&squares);
        let mut lengths = window_lengths(rewards.len()).filter(|&length| length < rewards.len());
        lengths.any(|length| {
            let (earlier, latest) = rewards.split_at(rewards.len() - length);
            let error = (variance / earlier.len() as f64 + variance / length as f64).sqrt();
            mean(earlier) - mean(latest) > DOUBTFUL_FALL * error
        })
    }
}

fn watched<'a>(record: &Record<'a>) -> &'a [Entry] {
    let start = record.entries.len().saturating_sub(WATCHED_RUNS as usize);
    &record.entries[start..]
}

/// The runs before this number have waited longer than 19 rewards in 20 have taken.
fn due_before(record: &Record) -> i64 {
    let scores = watched(record).iter().filter_map(|entry| entry.score);
    let mut delays: Vec<i64> = scores.map(|score| score.delay).collect();
    if delays.is_empty() {
        return 0;
    }
    let rank = delays.len() * 19 / 20;
    let (_, delay, _) = delays.select_nth_unstable(rank);
    record.next_number - 1 - *delay
}

fn window_lengths(longest: usize) -> impl Iterator<Item = usize> {
    let lengths = successors(Some(SHORTEST_WINDOW), |length| Some(length * 3 / 2));
    lengths
        .take_while(move |&length| length < longest)
        .chain([longest])
}

fn windows(observations: &[Observation], risk: f64) -> impl Iterator<Item = Interval> {
    window_lengths(observations.len()).map(move |length| {
        let latest = &observations[observations.len() - length..];
        Evidence::from_iter(latest.iter().copied()).interval(risk)
    })
}
