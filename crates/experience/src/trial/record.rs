//! A task's entries, and the comparisons that can be read from them.

use std::rc::Rc;

use super::evidence::{Evidence, Interval, Observation, boundary};
use super::shares::Shares;

/// A playbook's id. The default is the plain harness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Arm(pub(crate) i64);

impl Arm {
    pub(crate) const PLAIN: Self = Self(0);
}

pub(crate) struct Entry {
    pub(crate) number: i64,
    pub(crate) arm: Arm,
    pub(crate) shares: Rc<Shares>,
    pub(crate) score: Option<Score>,
}

#[derive(Clone, Copy)]
pub(crate) struct Score {
    pub(crate) reward: f64,
    pub(crate) cost_usd: Option<f64>,
    pub(crate) tokens: f64,
    /// Its place among the task's rewards.
    pub(crate) order: i64,
    /// How many more runs had begun by then.
    pub(crate) delay: i64,
}

pub(crate) struct Record<'a> {
    /// They are in the order in which they began.
    pub(super) entries: &'a [Entry],
    /// They are in the order of their rewards.
    pub(super) scored: Vec<(&'a Entry, Score)>,
    pub(super) next_number: i64,
    lowest_reward: f64,
    /// The whole range of two finite numbers may not be finite.
    half_range: f64,
    /// Tokens stand in for dollars where nothing is paid, or a price is unknown.
    counts_dollars: bool,
    highest_cost: f64,
}

impl Entry {
    /// Returns `None` unless the run could have gone to either arm, and went to one.
    pub(super) fn observe(&self, first: Arm, second: Arm, value: f64) -> Option<Observation> {
        if self.arm != first && self.arm != second {
            return None;
        }
        let first_share = self.shares.of(first);
        let second_share = self.shares.of(second);
        (first_share > 0.0 && second_share > 0.0).then(|| Observation {
            is_first_arm: self.arm == first,
            chance: first_share / (first_share + second_share),
            value,
        })
    }
}

impl<'a> Record<'a> {
    pub(crate) fn new(entries: &'a [Entry]) -> Self {
        let with_score = |entry: &'a Entry| Some((entry, entry.score?));
        let mut scored: Vec<_> = entries.iter().filter_map(with_score).collect();
        scored.sort_by_key(|(_, score)| score.order);

        let scores = || scored.iter().map(|(_, score)| score);
        let rewards = || scores().map(|score| score.reward);
        let lowest_reward = rewards().reduce(f64::min).unwrap_or_default();
        let highest_reward = rewards().reduce(f64::max).unwrap_or_default();
        let dollars: Option<f64> = scores().map(|score| score.cost_usd).sum();
        let counts_dollars = dollars.is_some_and(|sum| sum > 0.0);
        let costs = scores().map(|score| score.cost(counts_dollars));
        Self {
            entries,
            next_number: entries.last().map_or(0, |last| last.number + 1),
            lowest_reward,
            half_range: highest_reward / 2.0 - lowest_reward / 2.0,
            counts_dollars,
            highest_cost: costs.fold(f64::MIN_POSITIVE, f64::max),
            scored,
        }
    }

    /// The lowest reward is zero here, and the highest one. A run without a reward is zero too.
    pub(super) fn scaled_reward(&self, entry: &Entry) -> f64 {
        match entry.score {
            None => 0.0,
            Some(_) if self.half_range == 0.0 => 1.0,
            Some(score) => (score.reward / 2.0 - self.lowest_reward / 2.0) / self.half_range,
        }
    }

    pub(super) fn scaled_cost(&self, score: Score) -> f64 {
        score.cost(self.counts_dollars) / self.highest_cost
    }

    /// Takes a difference of scaled rewards back to the user's units.
    pub(crate) fn unscaled(&self, difference: f64) -> f64 {
        match self.half_range {
            0.0 => difference,
            half_range => 2.0 * difference * half_range,
        }
    }

    /// By how much the first arm's rewards are higher, among the runs that have one.
    pub(crate) fn gain(&self, first: Arm, second: Arm) -> Evidence {
        let entries = self.scored.iter().map(|(entry, _)| entry);
        entries
            .filter_map(|entry| entry.observe(first, second, self.scaled_reward(entry)))
            .collect()
    }

    /// The same, where a run without a reward has failed. Those that began after the newest run
    /// with one are still under way.
    pub(super) fn strict_gain(&self, first: Arm, second: Arm) -> Evidence {
        let newest = self.entries.iter().rposition(|entry| entry.score.is_some());
        let entries = &self.entries[..newest.map_or(0, |position| position + 1)];
        entries
            .iter()
            .filter_map(|entry| entry.observe(first, second, self.scaled_reward(entry)))
            .collect()
    }

    /// By how much the first arm's costs are above that `share` of the second's.
    pub(super) fn excess_cost(&self, first: Arm, second: Arm, share: f64) -> Evidence {
        let observe = |&(entry, score): &(&Entry, Score)| {
            let factor = if entry.arm == first { 1.0 } else { share };
            entry.observe(first, second, factor * self.scaled_cost(score))
        };
        self.scored.iter().filter_map(observe).collect()
    }

    pub(crate) fn runs_of(&self, arm: Arm) -> usize {
        self.entries.iter().filter(|entry| entry.arm == arm).count()
    }

    pub(crate) fn scores_of(&self, arm: Arm) -> Vec<Score> {
        let own = self.scored.iter().filter(|(entry, _)| entry.arm == arm);
        own.map(|&(_, score)| score).collect()
    }

    /// An arm's mean reward and its interval, in the user's units.
    pub(crate) fn mean_reward(&self, arm: Arm, risk: f64) -> Option<(f64, Interval)> {
        let own = self.scored.iter().filter(|(entry, _)| entry.arm == arm);
        let values: Vec<f64> = own.map(|(entry, _)| self.scaled_reward(entry)).collect();
        if values.is_empty() {
            return None;
        }
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum();
        let radius = boundary(variance, risk) / count;

        if self.half_range == 0.0 {
            let low = self.lowest_reward - radius;
            let high = self.lowest_reward + radius;
            return Some((self.lowest_reward, Interval { low, high }));
        }
        let reward = |scaled: f64| self.lowest_reward + self.unscaled(scaled.clamp(0.0, 1.0));
        let low = reward(mean - radius);
        let high = reward(mean + radius);
        Some((reward(mean), Interval { low, high }))
    }
}

impl Score {
    fn cost(self, counts_dollars: bool) -> f64 {
        match self.cost_usd {
            Some(dollars) if counts_dollars => dollars,
            _ => self.tokens,
        }
    }
}
