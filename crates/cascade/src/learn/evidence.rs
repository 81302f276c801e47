//! The thresholds that a random sample of decisions certifies.
//!
//! One guarantee is about all of a question's decisions. A question with few options has a further,
//! class-conditional one for each answer, about the decisions where the teacher would give it.
//! Without those, a rare answer could be lost every time.

use serde::{Deserialize, Serialize};

use super::bound;

/// A question of more options has only the guarantee about all its decisions.
pub(super) const MAX_GUARANTEED_ANSWERS: usize = 4;

/// An answer's own decisions may be lost at this many times the budget.
const ANSWER_ALLOWANCE: f64 = 5.0;

/// The overall guarantee rests on at most this many of the newest sampled decisions.
pub(super) const MAX_SAMPLE_SIZE: usize = 12_000;

/// How a scorer did on a sample that it was neither trained on nor selected by. This is stored as
/// JSON, so the fields' names are part of the file's format.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Evidence {
    #[serde(flatten)]
    pub(super) overall: Tally,
    /// A tally for each of the teacher's answers, if the answers have guarantees of their own.
    #[serde(default)]
    pub(super) by_answer: Vec<Tally>,
}

/// The evidence for one guarantee.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Tally {
    pub(super) count: usize,
    /// The probability that the scorer gave each of its wrong answers, highest first.
    wrong: Vec<f64>,
    /// The count that each earlier test of this guarantee had reached, lowest first.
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

/// The share of one answer's decisions that may be lost, or `None` where all may be, so that
/// nothing is guaranteed.
pub(super) fn answer_limit(max_loss: f64) -> Option<f64> {
    let limit = ANSWER_ALLOWANCE * max_loss;
    (limit < 1.0).then_some(limit)
}

impl Tally {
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
        let too_small = self
            .earlier
            .partition_point(|&count| !bound::passes(count, 0, limit, 0));
        self.earlier.len() - too_small
    }

    pub(super) fn is_large_enough(&self, limit: f64) -> bool {
        bound::passes(self.count, 0, limit, self.earlier_tests(limit))
    }

    /// The lowest threshold at which at most `limit` is lost, or `None` if the sample is too small
    /// to certify any.
    ///
    /// The loss only grows as the threshold falls, so to lower it until the bound fails is one test
    /// and not many.
    fn threshold(&self, limit: f64) -> Option<f64> {
        let allowed = bound::losses_allowed(self.count, limit, self.earlier_tests(limit))?;
        match self.wrong.get(allowed) {
            Some(first_too_many) => Some(first_too_many.next_up()),
            None => Some(0.0),
        }
    }
}

impl Evidence {
    /// `sample` is newest first, with `None` for a decision that the scorer could not take.
    pub(super) fn replace(&mut self, sample: &[Option<Trial>], guaranteed_answers: usize) {
        // The bound allows for a sample that grows. One that sheds its oldest decisions is a new
        // sample at each evaluation.
        if sample.len() >= MAX_SAMPLE_SIZE {
            self.end_test();
        }
        self.overall
            .replace(sample.iter().take(MAX_SAMPLE_SIZE).flatten());
        self.by_answer
            .resize_with(guaranteed_answers, Tally::default);
        for (label, tally) in self.by_answer.iter_mut().enumerate() {
            tally.replace(sample.iter().flatten().filter(|trial| trial.label == label));
        }
    }

    /// Voids the certificate. The next evaluation starts another test, which takes a share of the
    /// risk that is left.
    pub(super) fn end_test(&mut self) {
        self.overall.end_test();
        for tally in &mut self.by_answer {
            tally.end_test();
        }
    }

    /// The probability that `answer` must reach to be kept. Keeping it can lose any other answer,
    /// so each of those must be certified.
    pub(super) fn threshold(&self, max_loss: f64, answer: usize) -> Option<f64> {
        let mut threshold = self.overall.threshold(max_loss)?;
        if let Some(limit) = answer_limit(max_loss) {
            for (label, tally) in self.by_answer.iter().enumerate() {
                if label != answer {
                    threshold = threshold.max(tally.threshold(limit)?);
                }
            }
        }
        Some(threshold)
    }

    pub(super) fn keeps(&self, max_loss: f64, trial: &Trial) -> bool {
        self.threshold(max_loss, trial.answer)
            .is_some_and(|threshold| trial.probability >= threshold)
    }

    /// The highest threshold of any answer, or `None` until all answers are certified.
    pub(super) fn highest_threshold(&self, max_loss: f64) -> Option<f64> {
        let mut highest: f64 = 0.0;
        for answer in 0..self.by_answer.len().max(1) {
            highest = highest.max(self.threshold(max_loss, answer)?);
        }
        Some(highest)
    }
}

#[cfg(test)]
mod tests {
    use super::{Evidence, MAX_SAMPLE_SIZE, Trial};

    /// Each part has a number of trials, their answer, the right answer and their probability.
    fn sample(parts: &[(usize, usize, usize, f64)]) -> Vec<Option<Trial>> {
        let mut sample = Vec::new();
        for &(count, answer, label, probability) in parts {
            let trial = Trial {
                probability,
                answer,
                label,
            };
            sample.extend(vec![Some(trial); count]);
        }
        sample
    }

    fn evidence(sample: &[Option<Trial>], guaranteed_answers: usize) -> Evidence {
        let mut evidence = Evidence::default();
        evidence.replace(sample, guaranteed_answers);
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
        assert_eq!(evidence.threshold(0.02, 0), None);
        assert_eq!(evidence.threshold(0.02, 1), Some(0.0));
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
        assert!(passes_after(252));
        assert!(!passes_after(253));
    }

    #[test]
    fn each_evaluation_of_a_full_sample_is_a_test_of_its_own() {
        let tests_after_two_evaluations = |count: usize| {
            let sample = sample(&[(count, 0, 0, 1.0)]);
            let mut evidence = evidence(&sample, 0);
            evidence.replace(&sample, 0);
            evidence.overall.earlier.len()
        };
        assert_eq!(tests_after_two_evaluations(MAX_SAMPLE_SIZE - 1), 0);
        assert_eq!(tests_after_two_evaluations(MAX_SAMPLE_SIZE), 1);
    }
}
