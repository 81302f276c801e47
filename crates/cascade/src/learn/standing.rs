//! How far one question's answers are trusted, and how many of them are checked. It is a plain state machine.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bound;
use super::drift::Watch;
use super::evidence::{Evidence, Trial, answer_limit};

/// A question is audited from its third decision. One that never comes back could not repay it.
pub(super) const SIGHTINGS_TO_RECUR: u64 = 3;

/// The sampled share starts high, and falls to its floor as the sample fills.
const FIRST_SAMPLE_RATE: f64 = 0.5;
const LEAST_SAMPLE_RATE: f64 = 0.07;

/// A sample is full once it would hold so many losses at a promise's limit: that of all decisions, and each answer's.
const LOSSES_WANTED: f64 = 60.0;
const LOSSES_WANTED_OF_AN_ANSWER: f64 = 10.0;

/// While an answer has too few examples. Nearly all goes up then, so this only divides labels that are paid for anyway.
const GATHERING_SAMPLE_RATE: f64 = 0.7;

const SUSPICIOUS_SAMPLE_RATE: f64 = 0.5;

const LEAST_LABELS_FOR_A_LOOK: usize = 8;

/// Each budget in use has its own threshold to watch. The oldest watch makes room.
const MOST_WATCHES: usize = 8;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Standing {
    pub(super) decisions: u64,
    /// The size of the sample at the last look, with the decisions that the scorer could not take.
    labels: usize,
    labels_since_look: usize,
    watches: Vec<Watch>,
    #[serde(skip)]
    pub(super) evidence: Arc<Evidence>,
}

impl Standing {
    pub(super) fn has_recurred(&self) -> bool {
        self.decisions >= SIGHTINGS_TO_RECUR
    }

    /// The chance that the next decision joins the sample. It depends on the past alone, which keeps the sample unbiased.
    pub(super) fn sample_rate(&self, max_loss: f64) -> f64 {
        let size = self.labels + self.labels_since_look;
        if !self.has_recurred() {
            return 0.0;
        } else if !bound::passes(size, 0, max_loss, 0) {
            return 1.0;
        }
        let mut fullness = size as f64 * max_loss / LOSSES_WANTED;
        if let Some(limit) = answer_limit(max_loss) {
            for record in &self.evidence.by_answer {
                if !record.is_large_enough(limit) {
                    return GATHERING_SAMPLE_RATE;
                }
                fullness = fullness.min(record.count as f64 * limit / LOSSES_WANTED_OF_AN_ANSWER);
            }
        }
        let is_suspicious = self
            .watches
            .iter()
            .any(|watch| watch.max_loss == max_loss && watch.is_suspicious());
        let floor = if is_suspicious {
            SUSPICIOUS_SAMPLE_RATE
        } else {
            LEAST_SAMPLE_RATE
        };
        floor.max(FIRST_SAMPLE_RATE * (1.0 - fullness))
    }

    /// Takes a sampled decision that was made under `max_loss`. There is no trial if the scorer could not take it.
    ///
    /// Returns whether that has withdrawn the certificate, and so voided the sample.
    pub(super) fn observe(&mut self, max_loss: f64, was_kept: bool, trial: Option<Trial>) -> bool {
        self.labels_since_look += 1;
        if self.watches.iter().all(|watch| watch.max_loss != max_loss) {
            self.watches.truncate(MOST_WATCHES - 1);
            self.watches.insert(0, Watch::new(max_loss));
        }
        let evidence = &self.evidence;
        let promised = trial
            .map(|trial| trial.label)
            .filter(|&label| label < evidence.by_answer.len());
        for watch in &mut self.watches {
            let would_keep = |trial: Trial| match watch.max_loss == max_loss {
                true => was_kept,
                false => evidence
                    .threshold(watch.max_loss, trial.answer)
                    .is_some_and(|bar| trial.probability >= bar),
            };
            let was_lost = trial.is_some_and(|trial| !trial.is_right() && would_keep(trial));
            watch.observe(promised, was_lost);
        }
        let is_withdrawn = self.watches.iter().any(Watch::is_alarmed);
        if is_withdrawn {
            self.watches.clear();
            self.end_test();
        }
        is_withdrawn
    }

    pub(super) fn is_look_due(&self) -> bool {
        self.labels_since_look >= LEAST_LABELS_FOR_A_LOOK.max(self.labels / 10)
    }

    /// Takes the whole sample, newest first, as the scorer in force does on it.
    pub(super) fn look(&mut self, sample: &[Option<Trial>], promised_answers: usize) {
        Arc::make_mut(&mut self.evidence).replace(sample, promised_answers);
        self.labels = sample.len();
        self.labels_since_look = 0;
    }

    /// For when the scorer or the sample is replaced. Nothing is certified until the next look.
    pub(super) fn end_test(&mut self) {
        Arc::make_mut(&mut self.evidence).end_test();
        self.labels = 0;
        self.labels_since_look = 0;
    }
}
