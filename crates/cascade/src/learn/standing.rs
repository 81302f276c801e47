//! How far one question's answers are trusted, and how many of them are checked. It is a plain state machine.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Trial, least_sample};
use crate::gate::Bar;

/// A question is audited from its third decision. One that never comes back could not repay it.
pub(super) const SIGHTINGS_TO_RECUR: u64 = 3;

/// A tighter budget gets no probation.
const LEAST_LOSS_ON_PROBATION: f64 = 0.02;

/// Probation lasts as long as a flawless judge would need to show, with this risk, that it is within the budget.
const PROBATION_RISK: f64 = 0.05;

/// The sampled share starts high, and falls to its floor as the sample grows to hold so many losses at the budget's rate.
const FIRST_SAMPLE_RATE: f64 = 0.6;
const LEAST_SAMPLE_RATE: f64 = 0.07;
const LOSSES_WANTED: f64 = 25.0;

/// After a loss, until the next few audits have come out right.
const SUSPICIOUS_SAMPLE_RATE: f64 = 0.5;

/// The log-likelihood ratio that raises the alarm. A false one takes over `exp` of this many audits, on average.
const ALARM: f64 = 9.0;

/// The loss that a sudden change is taken to bring, if that is over four times the budget.
const SUDDEN_LOSS: f64 = 0.15;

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
    has_alarmed: bool,
    #[serde(skip)]
    pub(super) evidence: Arc<Evidence>,
}

/// Cumulative sums that grow while audits speak for a sudden, or for a slight, excess over one budget.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct Watch {
    max_loss: f64,
    sudden: f64,
    slight: f64,
}

impl Watch {
    /// Returns whether it raises the alarm.
    fn observe(&mut self, was_lost: bool) -> bool {
        let weigh = |sum: f64, feared: f64| {
            let feared = feared.min((1.0 + self.max_loss) / 2.0);
            let ratio = if was_lost { feared / self.max_loss } else { (1.0 - feared) / (1.0 - self.max_loss) };
            (sum + ratio.ln()).max(0.0)
        };
        (self.sudden, self.slight) =
            (weigh(self.sudden, SUDDEN_LOSS.max(4.0 * self.max_loss)), weigh(self.slight, 2.0 * self.max_loss));
        self.sudden.max(self.slight) >= ALARM
    }
}

impl Standing {
    pub(super) fn has_recurred(&self) -> bool {
        self.decisions >= SIGHTINGS_TO_RECUR
    }

    /// `None` on probation, when the policy's fixed threshold applies.
    pub(super) fn bar(&self, max_loss: f64) -> Option<Bar> {
        let probation = (PROBATION_RISK.ln() / (-max_loss).ln_1p()).ceil() as u64;
        match self.evidence.threshold(max_loss) {
            Some(threshold) => Some(Bar::Certified(threshold)),
            None if max_loss >= LEAST_LOSS_ON_PROBATION && self.decisions <= probation && !self.has_alarmed => None,
            None => Some(Bar::Unproven),
        }
    }

    /// The chance that the next decision joins the sample. It depends on the past alone, which keeps the sample unbiased.
    pub(super) fn sample_rate(&self, max_loss: f64) -> f64 {
        let size = self.labels + self.labels_since_look;
        if !self.has_recurred() {
            0.0
        } else if size < least_sample(max_loss) {
            1.0
        } else {
            let is_suspicious = self.watches.iter().any(|watch| watch.max_loss == max_loss && watch.sudden > 0.0);
            let floor = if is_suspicious { SUSPICIOUS_SAMPLE_RATE } else { LEAST_SAMPLE_RATE };
            floor.max(FIRST_SAMPLE_RATE * (1.0 - size as f64 * max_loss / LOSSES_WANTED))
        }
    }

    /// Takes a sampled decision that was made under `max_loss`. There is no trial if the scorer could not take it.
    ///
    /// Returns whether that has withdrawn the certificate, and so voided the sample.
    pub(super) fn observe(&mut self, max_loss: f64, was_kept: bool, trial: Option<Trial>) -> bool {
        self.labels_since_look += 1;
        if self.watches.iter().all(|watch| watch.max_loss != max_loss) {
            self.watches.truncate(MOST_WATCHES - 1);
            self.watches.insert(0, Watch { max_loss, sudden: 0.0, slight: 0.0 });
        }
        let (mut is_alarmed, mut is_withdrawn) = (false, false);
        for watch in &mut self.watches {
            let threshold = self.evidence.threshold(watch.max_loss);
            let would_keep = |trial: Trial| match watch.max_loss == max_loss {
                true => was_kept,
                false => threshold.is_some_and(|threshold| trial.probability >= threshold),
            };
            let was_lost = trial.is_some_and(|trial| !trial.is_right && would_keep(trial));
            if watch.observe(was_lost) {
                is_alarmed = true;
                // On probation nothing has changed: the judge was bad all along, and the sample shows it.
                is_withdrawn |= threshold.is_some();
            }
        }
        if is_alarmed {
            self.watches.clear();
            self.has_alarmed = true;
        }
        if is_withdrawn {
            self.look(&[], 0);
        }
        is_withdrawn
    }

    pub(super) fn is_look_due(&self) -> bool {
        self.labels_since_look >= LEAST_LABELS_FOR_A_LOOK.max(self.labels / 10)
    }

    /// The latest look always replaces the one before. To keep the better of them would break the bound.
    pub(super) fn look(&mut self, trials: &[Trial], labels: usize) {
        self.evidence = Evidence::of(trials).into();
        (self.labels, self.labels_since_look) = (labels, 0);
    }
}
