//! CUSUM tests that notice when audits show more loss than a certificate allows.

use serde::{Deserialize, Serialize};

use super::evidence::answer_limit;

/// The log-likelihood ratio that raises the alarm. On average, a false alarm takes more than
/// `exp(ALARM)` audits.
const ALARM: f64 = 9.0;

/// The loss that a sudden change is taken to bring, if that is over four times the limit.
const SUDDEN_LOSS: f64 = 0.15;

/// Watches the guarantees of one budget. This is stored as JSON, so the fields' names are part of
/// the file's format.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct DriftDetector {
    pub(super) max_loss: f64,
    #[serde(flatten)]
    overall: Cusum,
    #[serde(default)]
    by_answer: Vec<Cusum>,
}

/// These sums grow while the audits point to a sudden, or to a slight, excess over one limit.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Cusum {
    sudden: f64,
    slight: f64,
}

impl Cusum {
    fn observe(&mut self, limit: f64, was_lost: bool) {
        let update = |sum: f64, drifted_rate: f64| {
            let drifted_rate = drifted_rate.min((1.0 + limit) / 2.0);
            let likelihood_ratio = if was_lost {
                drifted_rate / limit
            } else {
                (1.0 - drifted_rate) / (1.0 - limit)
            };
            (sum + likelihood_ratio.ln()).max(0.0)
        };

        self.sudden = update(self.sudden, SUDDEN_LOSS.max(4.0 * limit));
        self.slight = update(self.slight, 2.0 * limit);
    }
}

impl DriftDetector {
    pub(super) fn new(max_loss: f64) -> Self {
        Self {
            max_loss,
            overall: Cusum::default(),
            by_answer: Vec::new(),
        }
    }

    /// `guaranteed_label` is the teacher's answer, if that has a guarantee of its own.
    pub(super) fn observe(&mut self, guaranteed_label: Option<usize>, was_lost: bool) {
        self.overall.observe(self.max_loss, was_lost);
        if let Some(label) = guaranteed_label
            && let Some(limit) = answer_limit(self.max_loss)
        {
            self.by_answer
                .resize_with(self.by_answer.len().max(label + 1), Cusum::default);
            self.by_answer[label].observe(limit, was_lost);
        }
    }

    fn all_sums(&self) -> impl Iterator<Item = &Cusum> {
        self.by_answer.iter().chain([&self.overall])
    }

    /// This holds from a loss until the next few audits have come out right.
    pub(super) fn is_suspicious(&self) -> bool {
        self.all_sums().any(|sums| sums.sudden > 0.0)
    }

    pub(super) fn is_alarmed(&self) -> bool {
        self.all_sums()
            .any(|sums| sums.sudden.max(sums.slight) >= ALARM)
    }
}
