//! What a calibration found, as text and as a page.

use reflexd_cascade::{Calibration, Shortfall, Terms, Trial, max_loss_of};
use reflexd_formatting::{escaped, table};
use reflexd_wire::Policy;

const POLICIES: [(&str, Policy); 3] = [
    ("fast", Policy::Fast),
    ("balanced", Policy::Balanced),
    ("quality", Policy::Quality),
];
const CALIBRATION_BINS: usize = 10;
const CURVE_POINTS: usize = 200;

/// Of the chart's plot, in pixels.
const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 300.0;

/// The chart ends at this loss, which is twice the loosest policy's.
const MAX_LOSS_SHOWN: f64 = 0.1;

pub struct CalibrationReport<'a> {
    pub instructions: &'a str,
    pub rows: usize,
    pub calibration: &'a Calibration,
}

/// Shares of the held-out rows.
struct Point {
    kept: f64,
    loss: f64,
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl CalibrationReport<'_> {
    fn share(&self, test: impl Fn(&&Trial) -> bool) -> f64 {
        self.calibration.sample.iter().filter(test).count() as f64
            / self.calibration.sample.len().max(1) as f64
    }

    fn keeping(&self, is_kept: impl Fn(&Trial) -> bool) -> Point {
        Point {
            kept: self.share(|trial| is_kept(trial)),
            loss: self.share(|trial| is_kept(trial) && !trial.is_right()),
        }
    }

    fn under(&self, max_loss: f64) -> Point {
        self.keeping(|trial| self.calibration.keeps(max_loss, trial))
    }

    fn calibration_error(&self) -> f64 {
        let mut gaps = [0.0; CALIBRATION_BINS];
        for trial in &self.calibration.sample {
            let bin = (trial.probability * CALIBRATION_BINS as f64) as usize;
            gaps[bin.min(CALIBRATION_BINS - 1)] += trial.probability - f64::from(trial.is_right());
        }
        gaps.iter().map(|gap| gap.abs()).sum::<f64>() / self.calibration.sample.len().max(1) as f64
    }

    pub fn text(&self) -> String {
        let Calibration {
            id,
            inputs,
            sample,
            unread,
            ..
        } = self.calibration;
        let mut notes = String::new();
        let row = |(name, policy): (&str, Policy)| {
            let budget = max_loss_of(policy);
            let figures = match self.calibration.terms(budget) {
                Ok(Terms { threshold, audited }) => {
                    let Point { kept, loss } = self.under(budget);
                    [
                        format!("{threshold:.4}"),
                        percent(kept),
                        percent(loss),
                        percent(1.0 - kept + kept * audited),
                    ]
                }
                Err(Shortfall {
                    answer,
                    rows,
                    needed,
                }) => {
                    let which = answer
                        .map(|answer| format!(" with the label {answer:?}, and there are {rows}"));
                    notes += &format!(
                        "To certify {name} takes {needed} held-out rows{}.\n",
                        which.unwrap_or_default()
                    );
                    ["none", "-", "-", "-"].map(str::to_owned)
                }
            };
            let [threshold, kept, loss, fee] = figures;
            [name.to_owned(), percent(budget), threshold, kept, loss, fee]
        };
        let policies = table(
            ["Policy", "Budget", "Threshold", "Kept", "Loss", "Fee"],
            1,
            POLICIES.into_iter().map(row),
        );
        if inputs.is_none() {
            notes += "No head beat the judge. One needs the same options in every row, and 100 rows besides those held out.\n";
        }
        if *unread > 0 {
            notes +=
                &format!("{unread} held-out rows were too long for the judge, and are left out.\n");
        }
        format!(
            "Head: {id}\nInputs: {}\nRows: {}, of which {} held out\nAccuracy: {}\nCalibration error: {:.3}\n\n{policies}\
             Kept and loss are shares of the held-out rows. The fee is the share that goes upstream, audits included.\n{notes}",
            inputs.unwrap_or("none; the judge answers alone"),
            self.rows,
            sample.len(),
            percent(self.share(|trial| trial.is_right())),
            self.calibration_error(),
        )
    }

    pub fn page(&self) -> String {
        let place = |loss: f64, share: f64| (loss / MAX_LOSS_SHOWN * WIDTH, (1.0 - share) * HEIGHT);
        let mut thresholds: Vec<f64> = self
            .calibration
            .sample
            .iter()
            .map(|trial| trial.probability)
            .collect();
        thresholds.sort_by(|a, b| b.total_cmp(a));
        let steps = thresholds
            .iter()
            .step_by(thresholds.len().div_ceil(CURVE_POINTS).max(1))
            .chain(thresholds.last());
        let points: Vec<Point> = steps
            .map(|&threshold| self.keeping(|trial| trial.probability >= threshold))
            .take_while(|point| point.loss <= MAX_LOSS_SHOWN)
            .collect();
        let line = |share: fn(f64) -> f64| -> String {
            points
                .iter()
                .map(|point| place(point.loss, share(point.kept)))
                .map(|(x, y)| format!("{x:.1},{y:.1} "))
                .collect()
        };
        let mark = |(name, policy): (&str, Policy)| {
            self.calibration.terms(max_loss_of(policy)).ok()?;
            let point = self.under(max_loss_of(policy));
            let (x, y) = place(point.loss, point.kept);
            Some(format!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="4"/><text x="{x:.1}" y="{y:.1}" dx="8" dy="14">{name}</text>"#
            ))
        };
        let tick = |step: u8| {
            let share = f64::from(step) / 5.0;
            let ((x, y), loss) = (
                place(share * MAX_LOSS_SHOWN, share),
                100.0 * share * MAX_LOSS_SHOWN,
            );
            format!(
                r#"<path d="M0 {y:.0}H{WIDTH}M{x:.0} 0V{HEIGHT}"/><text x="-8" y="{y:.0}" dy="4" text-anchor="end">{:.0}%</text>
<text x="{x:.0}" y="{HEIGHT}" dy="18" text-anchor="middle">{loss:.0}%</text>"#,
                100.0 * share
            )
        };
        format!(
            include_str!("calibration.html"),
            instructions = escaped(self.instructions),
            grid = (0..=5).map(tick).collect::<String>(),
            kept = line(|kept| kept),
            escalated = line(|kept| 1.0 - kept),
            marks = POLICIES.into_iter().filter_map(mark).collect::<String>(),
            summary = escaped(&self.text()),
        )
    }
}
