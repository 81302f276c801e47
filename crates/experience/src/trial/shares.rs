//! Divides a task's new runs among its arms.

use super::Trial;
use super::record::{Arm, Record, Unscored};

/// The incumbent and the best candidate each weigh one. No candidate weighs less than this, so a
/// bad start is not its end.
const MIN_WEIGHT: f64 = 0.15;

/// The share of the runs that keep checking on a promoted playbook.
const CHECKING_SHARE: f64 = 0.1;

/// Each arm's chance of getting a run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shares(pub(crate) Vec<(Arm, f64)>);

impl Shares {
    pub(crate) fn only(arm: Arm) -> Self {
        Self(vec![(arm, 1.0)])
    }

    pub(crate) fn of(&self, arm: Arm) -> f64 {
        let found = self.0.iter().find(|(each, _)| *each == arm);
        found.map_or(0.0, |&(_, share)| share)
    }

    /// `draw` is uniform from zero to one.
    pub(crate) fn choose(&self, mut draw: f64) -> Arm {
        let mut chosen = Arm::PLAIN;
        for &(arm, share) in &self.0 {
            chosen = arm;
            draw -= share;
            if draw < 0.0 {
                break;
            }
        }
        chosen
    }
}

impl Trial {
    /// A comparison is quickest between equal shares, so the incumbent keeps as many runs as the
    /// most promising candidate.
    pub(crate) fn shares(&self, record: &Record) -> Shares {
        let arms = self.candidates.iter().map(|candidate| candidate.arm);
        let guess = |arm| {
            let assuming = |unscored| record.gain_assuming(unscored, arm, self.incumbent).guess();
            let [one, other] = Unscored::EITHER.map(assuming);
            (arm, if one.0 <= other.0 { one } else { other })
        };
        let guesses: Vec<_> = arms.map(guess).collect();
        let best_gain = guesses
            .iter()
            .map(|(_, (gain, _))| *gain)
            .fold(0.0, f64::max);

        let mut weights = vec![(self.incumbent, 1.0)];
        for (arm, (gain, error)) in guesses {
            let lag = (best_gain - gain) / error;
            weights.push((arm, (-lag * lag / 2.0).exp().max(MIN_WEIGHT)));
        }
        if let Some(fallback) = self.fallback {
            let weight = if self.is_in_doubt(fallback, record) {
                1.0
            } else {
                total(&weights) * CHECKING_SHARE / (1.0 - CHECKING_SHARE)
            };
            weights.push((fallback, weight));
        }

        let total = total(&weights);
        for (_, weight) in &mut weights {
            *weight /= total;
        }
        Shares(weights)
    }
}

fn total(weights: &[(Arm, f64)]) -> f64 {
    weights.iter().map(|(_, weight)| weight).sum()
}
