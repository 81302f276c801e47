//! The threshold that a random sample of decisions certifies, by an exact binomial bound.

use serde::{Deserialize, Serialize};

/// The chance that one look at a sample certifies too low a threshold. It is less than the 5% that is promised, since a
/// sample is looked at again as it grows.
const RISK: f64 = 0.02;

/// How a scorer did on a sample that it was neither fitted on nor chosen by.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Evidence {
    pub(super) count: usize,
    /// The probability that it gave each of its wrong answers, highest first.
    wrong: Vec<f64>,
}

/// A scorer's answer to a decision whose right answer is known.
#[derive(Clone, Copy)]
pub struct Trial {
    pub probability: f64,
    pub is_right: bool,
}

impl Evidence {
    pub(super) fn of(trials: &[Trial]) -> Self {
        let mut wrong: Vec<f64> =
            trials.iter().filter(|trial| !trial.is_right).map(|trial| trial.probability).collect();
        wrong.sort_by(|a, b| b.total_cmp(a));
        Self { count: trials.len(), wrong }
    }

    /// The lowest threshold at which the loss is at most `max_loss`. `None` if the sample is too small to certify any.
    ///
    /// The loss only grows as the threshold falls, so to lower it until the bound fails is one test and not many.
    pub(super) fn threshold(&self, max_loss: f64) -> Option<f64> {
        let allowed = losses_allowed(self.count, max_loss)?;
        Some(self.wrong.get(allowed).map_or(0.0, |first_too_many| first_too_many.next_up()))
    }
}

/// The most losses among `count` decisions that a true rate of `max_loss` would give with no more than [`RISK`].
fn losses_allowed(count: usize, max_loss: f64) -> Option<usize> {
    let (mut log_term, mut tail) = (count as f64 * (-max_loss).ln_1p(), 0.0);
    let is_unlikely = |losses: &usize| {
        tail += log_term.exp();
        log_term += ((count - losses) as f64 / (losses + 1) as f64 * max_loss / (1.0 - max_loss)).ln();
        tail <= RISK
    };
    (0..count).take_while(is_unlikely).last()
}

/// The smallest sample that can certify a threshold.
pub(super) fn least_sample(max_loss: f64) -> usize {
    (RISK.ln() / (-max_loss).ln_1p()).ceil() as usize
}

#[cfg(test)]
mod tests {
    use super::{Evidence, Trial, least_sample, losses_allowed};

    /// The expected values are from `scipy.stats.binom.cdf`.
    #[test]
    fn the_bound_is_the_exact_one() {
        let cases = [(193, 0.02), (194, 0.02), (1000, 0.02), (3000, 0.006), (6000, 0.5)];
        assert_eq!(
            cases.map(|(count, rate)| losses_allowed(count, rate)),
            [None, Some(0), Some(10), Some(9), Some(2919)]
        );
        assert_eq!(least_sample(0.02), 194);
    }

    #[test]
    fn wrong_answers_of_one_probability_are_all_shut_out_together() {
        let trials: Vec<Trial> = (0..1000).map(|n| Trial { probability: 1.0, is_right: n >= 100 }).collect();
        assert!(Evidence::of(&trials).threshold(0.02) > Some(1.0));
        assert_eq!(Evidence::of(&trials[95..]).threshold(0.02), Some(0.0));
    }
}
