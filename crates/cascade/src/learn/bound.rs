//! An anytime-valid betting bound on a rate of losses. It holds however often a growing sample is
//! evaluated.
//!
//! A gambler stakes one unit on the rate being below the limit, at odds that are fair if it is just
//! at the limit. By Ville's inequality, if the rate is at or over the limit, the chance that the
//! stake ever grows to `1 / risk` is at most `risk`.

/// The chance that a guarantee is ever certified wrongly, in the whole life of a question.
const TOTAL_RISK: f64 = 0.05;

/// This many early tests of a guarantee get half of that risk between them.
const EARLY_TESTS: f64 = 3.0;

/// The stake is divided among these bets. Each has the rate that it bets on, as a share of the
/// limit, and its part of the stake.
const BETS: [(f64, f64); 3] = [(0.0, 0.4), (0.3, 0.3), (0.5, 0.3)];

/// The risk that a test may take after `earlier_tests` others. These add up to [`TOTAL_RISK`].
fn risk(earlier_tests: usize) -> f64 {
    let place = earlier_tests as f64 + EARLY_TESTS;
    TOTAL_RISK * EARLY_TESTS / (place * (place + 1.0))
}

/// What the stake has become.
fn wealth(count: usize, losses: usize, limit: f64) -> f64 {
    let mut wealth = 0.0;
    for (share, stake) in BETS {
        // A bet on a rate of zero has a logarithm of minus infinity, which must not be multiplied
        // by zero.
        let from_losses = if losses == 0 {
            0.0
        } else {
            losses as f64 * share.ln()
        };
        let from_the_rest = (count - losses) as f64 * ((1.0 - share * limit) / (1.0 - limit)).ln();
        wealth += stake * (from_losses + from_the_rest).exp();
    }
    wealth
}

/// Whether `losses` among `count` decisions show that their rate is below `limit`, which must be
/// below one.
pub(super) fn passes(count: usize, losses: usize, limit: f64, earlier_tests: usize) -> bool {
    wealth(count, losses, limit) * risk(earlier_tests) >= 1.0
}

/// The most losses that pass, or `None` if the sample is too small to pass even without any.
pub(super) fn losses_allowed(count: usize, limit: f64, earlier_tests: usize) -> Option<usize> {
    // Each loss costs the gambler, and at the limit's own rate nothing is gained. So a binary
    // search up to that many finds the answer.
    let candidates: Vec<usize> = (0..=(count as f64 * limit) as usize).collect();
    candidates
        .partition_point(|&losses| passes(count, losses, limit, earlier_tests))
        .checked_sub(1)
}

/// The smallest sample that can pass a first test.
pub(super) fn min_sample_size(limit: f64) -> usize {
    (0..)
        .take_while(|&count| !passes(count, 0, limit, 0))
        .count()
}

#[cfg(test)]
mod tests {
    use super::{TOTAL_RISK, losses_allowed, min_sample_size, passes, risk};

    #[test]
    fn the_risks_of_all_tests_add_up_to_the_total() {
        let sum: f64 = (0..1_000_000).map(risk).sum();
        assert!(sum <= TOTAL_RISK, "{sum}");
        assert!(sum > 0.999 * TOTAL_RISK, "{sum}");
    }

    /// This follows the binomial distribution exactly, and looks after every decision.
    #[test]
    fn a_rate_at_the_limit_seldom_passes_however_often_it_is_looked_at() {
        for limit in [0.006, 0.02, 0.1, 0.5] {
            let mut chance_of_losses = vec![1.0];
            let mut chance_to_pass = 0.0;
            for count in 1..=3000 {
                chance_of_losses.push(0.0);
                for losses in (0..count).rev() {
                    chance_of_losses[losses + 1] += chance_of_losses[losses] * limit;
                    chance_of_losses[losses] *= 1.0 - limit;
                }
                for losses in (0..count).take_while(|&losses| passes(count, losses, limit, 0)) {
                    chance_to_pass += std::mem::take(&mut chance_of_losses[losses]);
                }
            }
            assert!(chance_to_pass <= risk(0), "{limit}: {chance_to_pass}");
            assert!(chance_to_pass > risk(0) / 2.0, "{limit}: {chance_to_pass}");
        }
    }

    #[test]
    fn a_later_test_needs_more_evidence() {
        assert_eq!(min_sample_size(0.02), 253);
        assert_eq!(losses_allowed(252, 0.02, 0), None);
        assert_eq!(losses_allowed(253, 0.02, 0), Some(0));
        assert!(losses_allowed(3000, 0.02, 20) < losses_allowed(3000, 0.02, 0));
    }
}
