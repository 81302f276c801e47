//! The thresholds that a random sample of decisions certifies.
//!
//! One promise is about all of a question's decisions. A question of few options has a further one for each answer,
//! about the decisions where the teacher would give it. Without those a rare answer could be lost every time.

use serde::{Deserialize, Serialize};

use super::bound;

/// A question of more options has only the promise about all its decisions.
pub(super) const MOST_PROMISED_ANSWERS: usize = 4;

/// An answer's own decisions may be lost at so many times the budget.
const ANSWER_ALLOWANCE: f64 = 5.0;

/// The promise about all decisions rests on the newest so many of the sample.
pub(super) const MOST_SAMPLED: usize = 12_000;

/// How a scorer did on a sample that it was neither fitted on nor chosen by. It is stored as JSON.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Evidence {
    #[serde(flatten)]
    pub(super) overall: Record,
    /// By the teacher's answer. Empty unless the answers have promises of their own.
    #[serde(default)]
    pub(super) by_answer: Vec<Record>,
}

/// The evidence for one promise.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Record {
    pub(super) count: usize,
    /// The probability that the scorer gave each of its wrong answers, highest first.
    wrong: Vec<f64>,
    /// The count that each earlier test of this promise had reached, lowest first.
    #[serde(default)]
    earlier: Vec<usize>,
}

/// A scorer's answer to a decision whose right answer is known.
#[derive(Clone, Copy)]
pub struct Trial {
    pub probability: f64,
    pub(super) answer: usize,
    pub(super) label: usize,
}

impl Trial {
    pub fn is_right(&self) -> bool {
        self.answer == self.label
    }
}

/// The share of one answer's decisions that may be lost. `None` where all may, so that nothing is promised.
pub(super) fn answer_limit(max_loss: f64) -> Option<f64> {
    Some(ANSWER_ALLOWANCE * max_loss).filter(|&limit| limit < 1.0)
}

impl Record {
    fn replace<'a>(&mut self, trials: impl Iterator<Item = &'a Trial>) {
        self.count = 0;
        self.wrong.clear();
        for trial in trials {
            self.count += 1;
            if !trial.is_right() {
                self.wrong.push(trial.probability);
            }
        }
        self.wrong.sort_by(|a, b| b.total_cmp(a));
    }

    fn end_test(&mut self) {
        if self.count > 0 {
            let place = self.earlier.partition_point(|&count| count < self.count);
            self.earlier.insert(place, self.count);
        }
        self.replace(std::iter::empty());
    }

    /// A test whose sample was too small to pass has taken no risk, and does not count.
    fn earlier_tests(&self, limit: f64) -> usize {
        self.earlier.len()
            - self
                .earlier
                .partition_point(|&count| !bound::passes(count, 0, limit, 0))
    }

    pub(super) fn is_large_enough(&self, limit: f64) -> bool {
        bound::passes(self.count, 0, limit, self.earlier_tests(limit))
    }

    /// The lowest threshold at which at most `limit` is lost. `None` if the sample is too small to certify any.
    ///
    /// The loss only grows as the threshold falls, so to lower it until the bound fails is one test and not many.
    fn threshold(&self, limit: f64) -> Option<f64> {
        let allowed = bound::losses_allowed(self.count, limit, self.earlier_tests(limit))?;
        Some(
            self.wrong
                .get(allowed)
                .map_or(0.0, |first_too_many| first_too_many.next_up()),
        )
    }
}

impl Evidence {
    /// `sample` is newest first, with `None` for a decision that the scorer could not take.
    pub(super) fn replace(&mut self, sample: &[Option<Trial>], promised_answers: usize) {
        // The bound allows for a sample that grows. One that sheds its oldest is a new sample at each look.
        if sample.len() >= MOST_SAMPLED {
            self.end_test();
        }
        self.overall
            .replace(sample.iter().take(MOST_SAMPLED).flatten());
        self.by_answer
            .resize_with(promised_answers, Record::default);
        for (label, record) in self.by_answer.iter_mut().enumerate() {
            record.replace(sample.iter().flatten().filter(|trial| trial.label == label));
        }
    }

    /// Voids the certificate. The next look starts another test, which takes a share of the risk that is left.
    pub(super) fn end_test(&mut self) {
        self.overall.end_test();
        for record in &mut self.by_answer {
            record.end_test();
        }
    }

    /// What `answer` must reach to stay. To keep it can lose any other answer, so each of those must be certified.
    pub(super) fn threshold(&self, max_loss: f64, answer: usize) -> Option<f64> {
        let mut threshold = self.overall.threshold(max_loss)?;
        if let Some(limit) = answer_limit(max_loss) {
            for (_, other) in self
                .by_answer
                .iter()
                .enumerate()
                .filter(|&(label, _)| label != answer)
            {
                threshold = threshold.max(other.threshold(limit)?);
            }
        }
        Some(threshold)
    }

    /// The highest that any answer must reach. `None` until all can stay.
    pub(super) fn highest_threshold(&self, max_loss: f64) -> Option<f64> {
        let mut answers = 0..self.by_answer.len().max(1);
        answers.try_fold(0.0, |highest: f64, answer| {
            Some(highest.max(self.threshold(max_loss, answer)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Evidence, MOST_SAMPLED, Trial};

    /// Each part is so many trials of an answer, the right one, and a probability.
    fn sample(parts: &[(usize, usize, usize, f64)]) -> Vec<Option<Trial>> {
        let part = |&(count, answer, label, probability)| {
            vec![
                Some(Trial {
                    probability,
                    answer,
                    label
                });
                count
            ]
        };
        parts.iter().flat_map(part).collect()
    }

    fn evidence(sample: &[Option<Trial>], promised_answers: usize) -> Evidence {
        let mut evidence = Evidence::default();
        evidence.replace(sample, promised_answers);
        evidence
    }

    #[test]
    fn wrong_answers_of_one_probability_are_all_shut_out_together() {
        let threshold = |wrong| {
            evidence(&sample(&[(900, 0, 0, 1.0), (wrong, 0, 1, 1.0)]), 0).threshold(0.02, 0)
        };
        assert!(threshold(100) > Some(1.0));
        assert_eq!(threshold(3), Some(0.0));
    }

    #[test]
    fn while_an_answer_has_too_few_examples_no_other_stays() {
        let evidence = evidence(&sample(&[(5000, 0, 0, 0.99), (10, 1, 1, 0.99)]), 2);
        assert_eq!(
            [0, 1].map(|answer| evidence.threshold(0.02, answer)),
            [None, Some(0.0)]
        );
        assert_eq!(evidence.highest_threshold(0.02), None);
    }

    #[test]
    fn a_rare_answer_that_is_often_missed_raises_the_threshold_of_the_others() {
        let sample = sample(&[(9000, 0, 0, 0.99), (40, 1, 1, 0.9), (20, 0, 1, 0.97)]);
        assert_eq!(evidence(&sample, 0).threshold(0.02, 0), Some(0.0));
        assert_eq!(
            evidence(&sample, 2).threshold(0.02, 0),
            Some(0.97_f64.next_up())
        );
    }

    #[test]
    fn only_tests_that_could_have_passed_make_the_next_one_stricter() {
        let passes_after = |earlier: usize| {
            let mut evidence = evidence(&sample(&[(earlier, 0, 0, 1.0)]), 0);
            evidence.end_test();
            evidence.replace(&sample(&[(253, 0, 0, 1.0)]), 0);
            evidence.threshold(0.02, 0).is_some()
        };
        assert_eq!([252, 253].map(passes_after), [true, false]);
    }

    #[test]
    fn each_look_at_a_full_sample_is_a_test_of_its_own() {
        let tests_after_two_looks = |count: usize| {
            let sample = sample(&[(count, 0, 0, 1.0)]);
            let mut evidence = evidence(&sample, 0);
            evidence.replace(&sample, 0);
            evidence.overall.earlier.len()
        };
        assert_eq!(
            [MOST_SAMPLED - 1, MOST_SAMPLED].map(tests_after_two_looks),
            [0, 1]
        );
    }
}
