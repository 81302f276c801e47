//! Exact binomial tests of a rate of losses, and the risk that each may take.
//!
//! A test passes if so few losses would be unlikely at a rate just at the limit. Each test is
//! another chance to pass by luck, so all the tests of a guarantee divide one total risk. Testing
//! seldom and exactly allows more losses than a bound that holds at every size of the sample.

/// The chance that a guarantee is ever certified wrongly, in the whole life of a question.
pub(super) const TOTAL_RISK: f64 = 0.05;

/// The first test takes more than the others, since it decides how soon anything is kept, and is
/// the only one of a calibration.
const FIRST_RISK: f64 = 0.0061;
const MAX_FIRST_SHARE: f64 = 0.25;

/// A small sample is soon outgrown, so its test serves few decisions. A later test therefore takes
/// this share of the remaining risk for each loss that its sample would hold at the limit.
const SHARE_PER_LOSS: f64 = 1.0 / 150.0;
const MIN_SHARE: f64 = 0.055;

/// The largest share halves after this many tests and goes on falling, so that the remaining risk
/// shrinks only with a power of their number.
const TESTS_TO_HALVE_THE_SHARE: f64 = 3.0;

/// Beyond this many passing counts, a test uses nearly all of its risk, and to find out how much
/// would only take time.
const MAX_COUNTS_FOR_A_REFUND: usize = 64;

/// A scorer is tested again once its sample has grown by this factor.
const GROWTH_BETWEEN_TESTS: f64 = 1.5;

/// The smallest sample that passes if it has no loss.
fn min_size(limit: f64, risk: f64) -> f64 {
    (risk.ln() / (-limit).ln_1p()).ceil().max(1.0)
}

/// The smallest sample that can pass a first test.
pub(super) fn min_sample_size(limit: f64) -> usize {
    min_size(limit, FIRST_RISK) as usize
}

/// One test, on the oldest `size` decisions of a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Test {
    pub(super) size: usize,
    limit: f64,
    risk: f64,
}

impl Test {
    /// The chance, at a rate just at the limit, of no loss, of at most one, and so on, for as many
    /// losses as pass.
    pub(super) fn passing_chances(self) -> impl Iterator<Item = f64> {
        // The chance of no loss at all can be too small for a float, so its logarithm is carried.
        let log_odds = (self.limit / (1.0 - self.limit)).ln();
        let mut log_chance = self.size as f64 * (-self.limit).ln_1p();
        let mut at_most = 0.0;
        (0..self.size).map_while(move |losses| {
            at_most += log_chance.exp();
            log_chance += log_odds + ((self.size - losses) as f64 / (losses + 1) as f64).ln();
            (at_most <= self.risk).then_some(at_most)
        })
    }

    /// The chance that it passes wrongly. Losses come in whole numbers, so this is less than the
    /// risk that it was allowed.
    fn risk_taken(self) -> f64 {
        let mut taken = 0.0;
        for (losses, chance) in self.passing_chances().enumerate() {
            if losses == MAX_COUNTS_FOR_A_REFUND {
                return self.risk;
            }
            taken = chance;
        }
        taken
    }
}

/// Counts out the tests of one guarantee at one limit, scorer by scorer. It is told only the sizes
/// of samples, so no test can wait for a lucky moment.
pub(super) struct Schedule {
    limit: f64,
    remaining_risk: f64,
    tests: usize,
}

impl Schedule {
    /// `limit` must be between zero and one.
    pub(super) fn new(limit: f64, total_risk: f64) -> Self {
        Self {
            limit,
            remaining_risk: total_risk,
            tests: 0,
        }
    }

    /// Takes the next scorer, whose sample has grown from `first_count` to `count`, and returns its
    /// latest test. A sample that is too small to pass gets none, and so takes no risk.
    pub(super) fn advance(&mut self, first_count: usize, count: usize) -> Option<Test> {
        let mut latest = None;
        let mut size = first_count as f64;
        loop {
            size = size.max(min_size(self.limit, self.risk_allowed(0.0)));
            if size > count as f64 {
                return latest;
            }
            let test = Test {
                size: size as usize,
                limit: self.limit,
                risk: self.risk_allowed(size),
            };
            self.remaining_risk -= test.risk_taken();
            self.tests += 1;
            latest = Some(test);
            size = (size * GROWTH_BETWEEN_TESTS).ceil();
        }
    }

    /// The risk that the next test may take, if its sample has this size.
    fn risk_allowed(&self, size: f64) -> f64 {
        if self.tests == 0 {
            return FIRST_RISK.min(MAX_FIRST_SHARE * self.remaining_risk);
        }
        let wanted = MIN_SHARE.max(size * self.limit * SHARE_PER_LOSS);
        let largest = TESTS_TO_HALVE_THE_SHARE / (TESTS_TO_HALVE_THE_SHARE + self.tests as f64);
        self.remaining_risk * wanted.min(largest)
    }
}

#[cfg(test)]
mod tests {
    use super::{Schedule, TOTAL_RISK, Test, min_sample_size};

    #[test]
    fn the_chances_that_any_test_passes_wrongly_add_up_to_less_than_the_total() {
        for total in [TOTAL_RISK, 0.0375, 0.001] {
            for (limit, growth) in [(0.02, 10), (0.02, 400), (0.006, 400), (0.5, 400)] {
                let mut schedule = Schedule::new(limit, total);
                let mut sum = 0.0;
                for scorer in 1..300 {
                    let size = (scorer * growth).min(12_000);
                    if let Some(test) = schedule.advance(size, size) {
                        sum += test.passing_chances().last().unwrap();
                    }
                }
                assert!(sum < total, "{sum}");
                assert!(sum > 0.75 * total, "{sum}");
            }
        }
    }

    /// The values are those of `scipy.stats.binom.cdf`.
    #[test]
    fn the_most_losses_that_pass_are_those_of_the_binomial_distribution() {
        for (size, limit, most, chance) in [
            (299, 0.02, 0, 0.002380108),
            (3000, 0.02, 39, 0.002351852),
            (4500, 0.006, 13, 0.002187361),
            (12000, 0.5, 5845, 0.002394401),
        ] {
            let test = Test {
                size,
                limit,
                risk: 0.0024,
            };
            let chances: Vec<f64> = test.passing_chances().collect();
            assert_eq!(chances.len(), most + 1);
            assert!((chances[most] - chance).abs() < 1e-8, "{test:?}");
        }
    }

    #[test]
    fn a_scorer_is_tested_when_it_arrives_and_whenever_its_sample_has_grown_by_half() {
        let size = |first_count, count| {
            let test = Schedule::new(0.02, TOTAL_RISK).advance(first_count, count);
            test.map(|test| test.size)
        };
        assert_eq!(min_sample_size(0.02), 253);
        assert_eq!(size(8, 252), None);
        assert_eq!(size(8, 379), Some(253));
        assert_eq!(size(8, 380), Some(380));
        assert_eq!(size(1000, 1499), Some(1000));
        assert_eq!(size(1000, 2300), Some(2250));
    }

    #[test]
    fn a_test_is_charged_the_chance_that_it_passes_wrongly() {
        let mut schedule = Schedule::new(0.02, TOTAL_RISK);
        assert_eq!(schedule.advance(8, 100), None);
        assert_eq!(schedule.remaining_risk, TOTAL_RISK);

        // Of 300 decisions, none may be lost.
        schedule.advance(300, 300);
        let charged = TOTAL_RISK - schedule.remaining_risk;
        assert!((charged - 0.98_f64.powi(300)).abs() < 1e-12, "{charged}");
    }

    #[test]
    fn a_larger_sample_may_take_more_of_the_risk() {
        let second_risk = |size| {
            let mut schedule = Schedule::new(0.02, TOTAL_RISK);
            schedule.advance(253, 253);
            schedule.advance(size, size).unwrap().risk
        };
        assert!(second_risk(2000) > 4.0 * second_risk(400));
    }
}
