//! The result of calibrating a question: what a server would do with it under each loss budget.

use super::bound::min_sample_size;
use super::certificate::Certificate;
use super::evidence::{Trial, answer_limit};

pub struct Calibration {
    pub id: String,
    /// The inputs of the head, if one beat the judge alone.
    pub inputs: Option<&'static str>,
    /// The rows that were held out.
    pub sample: Vec<Trial>,
    /// The number of held-out rows that neither the judge nor the encoder could take.
    pub unscored_rows: usize,
    /// The names of the answers that have guarantees of their own, in the order of the evidence.
    pub(super) guaranteed_answers: Vec<String>,
    pub(super) certificate: Certificate,
}

/// What a server would do under one budget.
pub struct OperatingPoint {
    /// The highest threshold of any answer.
    pub threshold: f64,
    /// The share of the kept answers that would be audited.
    pub audited: f64,
}

/// Why nothing is certified under one budget.
pub struct Shortfall<'a> {
    /// The answer that has too few held-out rows, or `None` if there are too few in all.
    pub answer: Option<&'a str>,
    pub rows: usize,
    pub needed: usize,
}

impl Calibration {
    pub fn operating_point(&self, max_loss: f64) -> Result<OperatingPoint, Shortfall<'_>> {
        let evidence = &self.certificate.evidence;
        if let Some(threshold) = evidence.highest_threshold(max_loss) {
            return Ok(OperatingPoint {
                threshold,
                audited: self.certificate.sample_rate(max_loss),
            });
        }

        let answers = evidence.by_answer.iter().zip(&self.guaranteed_answers);
        if evidence.overall.is_large_enough(max_loss)
            && let Some(limit) = answer_limit(max_loss)
            && let Some((rarest, name)) = answers.min_by_key(|(tally, _)| tally.count)
        {
            return Err(Shortfall {
                answer: Some(name),
                rows: rarest.count,
                needed: min_sample_size(limit),
            });
        }
        Err(Shortfall {
            answer: None,
            rows: evidence.overall.count,
            needed: min_sample_size(max_loss),
        })
    }

    pub fn keeps(&self, max_loss: f64, trial: &Trial) -> bool {
        self.certificate.evidence.keeps(max_loss, trial)
    }
}
