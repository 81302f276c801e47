//! Cumulative-sum tests that notice when audits show more loss than a certificate allows.

use serde::{Deserialize, Serialize};

use super::evidence::answer_limit;

/// The log-likelihood ratio that raises the alarm. A false one takes over `exp` of this many audits, on average.
const ALARM: f64 = 9.0;

/// The loss that a sudden change is taken to bring, if that is over four times the limit.
const SUDDEN_LOSS: f64 = 0.15;

/// Watches the promises of one budget. It is stored as JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Watch {
    pub(super) max_loss: f64,
    #[serde(flatten)]
    overall: Sums,
    #[serde(default)]
    by_answer: Vec<Sums>,
}

/// They grow while audits speak for a sudden, or for a slight, excess over one limit.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Sums {
    sudden: f64,
    slight: f64,
}

impl Sums {
    fn observe(&mut self, limit: f64, was_lost: bool) {
        let weigh = |sum: f64, feared: f64| {
            let feared = feared.min((1.0 + limit) / 2.0);
            let ratio = if was_lost {
                feared / limit
            } else {
                (1.0 - feared) / (1.0 - limit)
            };
            (sum + ratio.ln()).max(0.0)
        };
        self.sudden = weigh(self.sudden, SUDDEN_LOSS.max(4.0 * limit));
        self.slight = weigh(self.slight, 2.0 * limit);
    }
}

impl Watch {
    pub(super) fn new(max_loss: f64) -> Self {
        Self {
            max_loss,
            overall: Sums::default(),
            by_answer: Vec::new(),
        }
    }

    /// `promised` is the teacher's answer, if that has a promise of its own.
    pub(super) fn observe(&mut self, promised: Option<usize>, was_lost: bool) {
        self.overall.observe(self.max_loss, was_lost);
        if let Some((label, limit)) = promised.zip(answer_limit(self.max_loss)) {
            self.by_answer
                .resize_with(self.by_answer.len().max(label + 1), Sums::default);
            self.by_answer[label].observe(limit, was_lost);
        }
    }

    fn all_sums(&self) -> impl Iterator<Item = &Sums> {
        self.by_answer.iter().chain([&self.overall])
    }

    /// After a loss, until the next few audits have come out right.
    pub(super) fn is_suspicious(&self) -> bool {
        self.all_sums().any(|sums| sums.sudden > 0.0)
    }

    pub(super) fn is_alarmed(&self) -> bool {
        self.all_sums()
            .any(|sums| sums.sudden.max(sums.slight) >= ALARM)
    }
}
