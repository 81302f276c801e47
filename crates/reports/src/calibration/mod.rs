//! What a calibration found, as text and as a page.

mod advice;
mod finding;
mod outcome;
mod page;
mod text;

use reflexd_cascade::{Calibration, Trial, max_loss_of};
use reflexd_wire::Policy;

use self::outcome::{Certified, PolicyOutcome, Shares};

/// From the loosest to the strictest.
const POLICIES: [(&str, Policy); 3] = [
    ("fast", Policy::Fast),
    ("balanced", Policy::Balanced),
    ("quality", Policy::Quality),
];
const CALIBRATION_BINS: usize = 10;
const CURVE_POINTS: usize = 200;

pub struct CalibrationReport<'a> {
    pub file_name: &'a str,
    pub time: &'a str,
    pub instructions: &'a str,
    pub rows: usize,
    pub calibration: &'a Calibration,
}

impl CalibrationReport<'_> {
    pub fn text(&self) -> String {
        text::render(self)
    }

    pub fn page(&self) -> String {
        page::render(self)
    }

    fn share(&self, test: impl Fn(&Trial) -> bool) -> f64 {
        let sample = &self.calibration.sample;
        let count = sample.iter().filter(|trial| test(trial)).count();
        count as f64 / sample.len().max(1) as f64
    }

    fn shares_if_kept(&self, is_kept: impl Fn(&Trial) -> bool) -> Shares {
        Shares {
            kept: self.share(&is_kept),
            loss: self.share(|trial| is_kept(trial) && !trial.is_right()),
        }
    }

    fn calibration_error(&self) -> f64 {
        let mut gaps = [0.0; CALIBRATION_BINS];
        for trial in &self.calibration.sample {
            let bin = (trial.probability * CALIBRATION_BINS as f64) as usize;
            gaps[bin.min(CALIBRATION_BINS - 1)] += trial.probability - f64::from(trial.is_right());
        }
        gaps.iter().map(|gap| gap.abs()).sum::<f64>() / self.calibration.sample.len().max(1) as f64
    }

    fn outcomes(&self) -> [PolicyOutcome<'_>; 3] {
        POLICIES.map(|(name, policy)| {
            let budget = max_loss_of(policy);
            let point = self.calibration.operating_point(budget);
            let result = point.map(|point| Certified {
                threshold: point.threshold,
                audited: point.audited,
                shares: self.shares_if_kept(|trial| self.calibration.keeps(budget, trial)),
            });
            PolicyOutcome {
                name,
                is_default: matches!(policy, Policy::Balanced),
                budget,
                result,
            }
        })
    }

    /// Lowers the threshold step by step, from keeping nothing to keeping everything.
    fn curve(&self) -> Vec<Shares> {
        let sample = &self.calibration.sample;
        let mut thresholds: Vec<f64> = sample.iter().map(|trial| trial.probability).collect();
        thresholds.push(f64::INFINITY);
        thresholds.sort_by(|a, b| b.total_cmp(a));

        let stride = thresholds.len().div_ceil(CURVE_POINTS);
        thresholds
            .iter()
            .step_by(stride)
            .chain(thresholds.last())
            .map(|&threshold| self.shares_if_kept(|trial| trial.probability >= threshold))
            .collect()
    }
}
