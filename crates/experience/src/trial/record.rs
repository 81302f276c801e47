//! A task's entries, and the comparisons that can be read from them.

use std::rc::Rc;

use super::evidence::{Evidence, Interval, Observation, boundary};
use super::scale::Scale;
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

/// What a run without a reward is taken to have done.
#[derive(Clone, Copy)]
pub(super) enum Unscored {
    Failed,
    Succeeded,
}

impl Unscored {
    pub(super) const EITHER: [Self; 2] = [Self::Failed, Self::Succeeded];
}

pub(crate) struct Record<'a> {
    /// They are in the order in which they began.
    pub(super) entries: &'a [Entry],
    /// They are in the order of their rewards.
    pub(super) scored: Vec<(&'a Entry, Score)>,
    pub(super) next_number: i64,
    /// The test compares rewards on this one.
    scale: Scale,
    full_scale: Scale,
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
        let mut rewards: Vec<f64> = scores().map(|score| score.reward).collect();
        rewards.sort_unstable_by(f64::total_cmp);
        let dollars: Option<f64> = scores().map(|score| score.cost_usd).sum();
        let counts_dollars = dollars.is_some_and(|sum| sum > 0.0);
        let costs = scores().map(|score| score.cost(counts_dollars));
        Self {
            entries,
            next_number: entries.last().map_or(0, |last| last.number + 1),
            scale: Scale::without_outliers(&rewards),
            full_scale: Scale::spanning(&rewards),
            counts_dollars,
            highest_cost: costs.fold(f64::MIN_POSITIVE, f64::max),
            scored,
        }
    }

    pub(super) fn scaled_reward(&self, entry: &Entry, unscored: Unscored) -> f64 {
        match (entry.score, unscored) {
            (Some(score), _) => self.scale.clipped(score.reward),
            (None, Unscored::Failed) => 0.0,
            (None, Unscored::Succeeded) => 1.0,
        }
    }

    pub(super) fn scaled_cost(&self, score: Score) -> f64 {
        score.cost(self.counts_dollars) / self.highest_cost
    }

    /// Takes a difference of scaled rewards back to the user's units.
    pub(crate) fn unscaled(&self, difference: f64) -> f64 {
        self.scale.distance(difference)
    }

    /// By how much the first arm's rewards are higher, among the runs that have one.
    pub(crate) fn gain(&self, first: Arm, second: Arm) -> Evidence {
        self.compare_scored(first, second, |reward| self.scale.clipped(reward))
    }

    /// The same, with outliers at their full size.
    pub(super) fn unclipped_gain(&self, first: Arm, second: Arm) -> Evidence {
        self.compare_scored(first, second, |reward| self.scale.unclipped(reward))
    }

    fn compare_scored(&self, first: Arm, second: Arm, value: impl Fn(f64) -> f64) -> Evidence {
        let observe =
            |(entry, score): &(&Entry, Score)| entry.observe(first, second, value(score.reward));
        self.scored.iter().filter_map(observe).collect()
    }

    /// The same among all runs. Those after the newest with a reward are still under way.
    pub(super) fn gain_assuming(&self, unscored: Unscored, first: Arm, second: Arm) -> Evidence {
        let newest = self.entries.iter().rposition(|entry| entry.score.is_some());
        let entries = &self.entries[..newest.map_or(0, |position| position + 1)];
        let observe =
            |entry: &Entry| entry.observe(first, second, self.scaled_reward(entry, unscored));
        entries.iter().filter_map(observe).collect()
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

    /// An arm's mean reward in the user's units. It has an interval once two rewards have differed.
    pub(crate) fn mean_reward(&self, arm: Arm, risk: f64) -> Option<(f64, Option<Interval>)> {
        let scale = self.full_scale;
        let scores = self.scores_of(arm);
        let values: Vec<f64> = scores
            .iter()
            .map(|score| scale.clipped(score.reward))
            .collect();
        if values.is_empty() {
            return None;
        }
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum();
        let radius = boundary(variance, risk) / count;
        let interval = Interval {
            low: scale.reward_at(mean - radius),
            high: scale.reward_at(mean + radius),
        };
        Some((
            scale.reward_at(mean),
            (!scale.is_flat()).then_some(interval),
        ))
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
