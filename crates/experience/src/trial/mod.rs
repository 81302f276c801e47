//! The test by which a task's playbooks are promoted, dropped and rolled back. It is a plain
//! function of the runs so far, so it needs no state of its own and can be simulated.
//!
//! An *arm* is a playbook or the plain harness. Each run is drawn for one by the `shares` of its
//! time, and becomes an *entry*. The *incumbent* is the arm in force, each *candidate* is compared
//! with it, and its *fallback* is the arm that it has replaced. `evidence` has the statistics.

mod evidence;
mod record;
mod scale;
mod shares;
#[cfg(test)]
mod simulation;
mod watch;

pub(crate) use self::evidence::Interval;
use self::record::Unscored;
pub(crate) use self::record::{Arm, Entry, Record, Score};
pub(crate) use self::scale::is_good_alone;
pub(crate) use self::shares::Shares;

/// A candidate that has had no verdict after this many of its task's runs is dropped.
pub(crate) const MAX_TRIAL_RUNS: i64 = 50_000;

/// The watch over an incumbent looks back over this many runs.
pub(crate) const WATCHED_RUNS: i64 = 4096;

/// A reward counts as the same if it is lower by no more than this share of the rewards' range.
const SAME_REWARD: f64 = 0.05;

/// A cost counts as lower if it is at most this share of the other.
const LOWER_COST: f64 = 0.9;

#[derive(Clone, Default)]
pub(crate) struct Trial {
    pub(crate) incumbent: Arm,
    /// The plain harness has none.
    pub(crate) fallback: Option<Arm>,
    pub(crate) was_promoted_for_cost: bool,
    pub(crate) candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) arm: Arm,
    /// Its place among all the candidates that its task has ever had, from one.
    pub(crate) number: i64,
    pub(crate) first_entry: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Better(Arm),
    Cheaper(Arm),
    Worse(Arm),
    Inconclusive(Arm),
    RewardRegressed,
    CostRegressed,
}

/// How many runs and rewards may arrive between two reviews. A review reads every entry, so this
/// grows with their number.
pub(crate) fn review_period(entries: i64) -> i64 {
    entries.clamp(1, MAX_TRIAL_RUNS).isqrt()
}

impl Candidate {
    /// The chance that it is promoted wrongly. These add up to under 5%, however many candidates a
    /// task gets, and the first eight have equal chances.
    pub(crate) fn risk(self) -> f64 {
        0.2 / (self.number.max(8) as f64).powi(2)
    }
}

impl Trial {
    /// Returns one change that the record calls for. Review again once it has been made.
    pub(crate) fn review(&self, record: &Record) -> Option<Verdict> {
        if let Some(regression) = self.regression(record) {
            return Some(regression);
        }

        let mut wins = Vec::new();
        for &candidate in &self.candidates {
            let gain = record.gain(candidate.arm, self.incumbent);
            let gain = gain.interval(candidate.risk());
            if gain.high < 0.0 {
                return Some(Verdict::Worse(candidate.arm));
            }
            match self.win(candidate, gain, record) {
                Some(verdict) => wins.push((gain.low, verdict)),
                None if record.next_number - candidate.first_entry >= MAX_TRIAL_RUNS => {
                    return Some(Verdict::Inconclusive(candidate.arm));
                }
                None => {}
            }
        }
        let surest = wins.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
        surest.map(|(_, verdict)| verdict)
    }

    /// Each end of an interval is wrong with half its risk, and there are two ways to win.
    fn win(&self, candidate: Candidate, gain: Interval, record: &Record) -> Option<Verdict> {
        if gain.low <= -SAME_REWARD {
            return None;
        }
        // A rare disaster is clipped like any outlier, but must not be ignored.
        let unclipped = record.unclipped_gain(candidate.arm, self.incumbent);
        if unclipped.difference()? <= -SAME_REWARD {
            return None;
        }
        // Otherwise it could win because its failures are scored late, or its rival's successes.
        let mut least_gain = gain.low;
        for unscored in Unscored::EITHER {
            let assumed = record.gain_assuming(unscored, candidate.arm, self.incumbent);
            least_gain = least_gain.min(assumed.interval(candidate.risk()).low);
        }
        if least_gain > 0.0 {
            return Some(Verdict::Better(candidate.arm));
        }

        let excess = record.excess_cost(candidate.arm, self.incumbent, LOWER_COST);
        let is_cheaper = excess.interval(candidate.risk()).high < 0.0;
        (is_cheaper && least_gain > -SAME_REWARD).then_some(Verdict::Cheaper(candidate.arm))
    }
}
