//! What a calibration found, as text and as a page.

use reflexd_cascade::{Calibration, OperatingPoint, Shortfall, Trial, max_loss_of};
use reflexd_formatting::{escaped, table};
use reflexd_wire::Policy;

const POLICIES: [(&str, Policy); 3] = [
    ("fast", Policy::Fast),
    ("balanced", Policy::Balanced),
    ("quality", Policy::Quality),
];
const CALIBRATION_BINS: usize = 10;
const CURVE_POINTS: usize = 200;
const GRID_STEPS: u8 = 5;

/// The size of the chart's plot, in pixels.
const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 300.0;

/// The chart ends at this loss, which is twice the loosest policy's.
const MAX_LOSS_SHOWN: f64 = 0.1;

pub struct CalibrationReport<'a> {
    pub instructions: &'a str,
    pub rows: usize,
    pub calibration: &'a Calibration,
}

/// The shares of the held-out rows that are kept local, and that are both kept and wrong.
struct Point {
    kept: f64,
    loss: f64,
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl CalibrationReport<'_> {
    fn share(&self, test: impl Fn(&Trial) -> bool) -> f64 {
        let sample = &self.calibration.sample;
        let count = sample.iter().filter(|trial| test(trial)).count();
        count as f64 / sample.len().max(1) as f64
    }

    fn point_if_kept(&self, is_kept: impl Fn(&Trial) -> bool) -> Point {
        Point {
            kept: self.share(&is_kept),
            loss: self.share(|trial| is_kept(trial) && !trial.is_right()),
        }
    }

    fn point_at_budget(&self, max_loss: f64) -> Point {
        self.point_if_kept(|trial| self.calibration.keeps(max_loss, trial))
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
        let calibration = self.calibration;
        let mut rows = Vec::new();
        let mut notes = String::new();
        for (name, policy) in POLICIES {
            let budget = max_loss_of(policy);
            let [threshold, kept, loss, fee] = match calibration.operating_point(budget) {
                Ok(certified) => self.figures(budget, certified),
                Err(shortfall) => {
                    notes += &shortfall_note(name, shortfall);
                    ["none", "-", "-", "-"].map(str::to_owned)
                }
            };
            rows.push([name.to_owned(), percent(budget), threshold, kept, loss, fee]);
        }
        let header = ["Policy", "Budget", "Threshold", "Kept", "Loss", "Fee"];
        let policies = table(header, 1, rows.into_iter());

        if calibration.inputs.is_none() {
            notes += "No head beat the judge. One needs the same options in every row, \
                      and 100 rows besides those held out.\n";
        }
        let unscored_rows = calibration.unscored_rows;
        if unscored_rows > 0 {
            notes += &format!(
                "{unscored_rows} held-out rows were too long for the judge, and are left out.\n"
            );
        }

        format!(
            "Head: {}\n\
             Inputs: {}\n\
             Rows: {}, of which {} held out\n\
             Accuracy: {}\n\
             Calibration error: {:.3}\n\n\
             {policies}\
             Kept and loss are shares of the held-out rows. \
             The fee is the share that goes upstream, audits included.\n\
             {notes}",
            calibration.id,
            calibration
                .inputs
                .unwrap_or("none; the judge answers alone"),
            self.rows,
            calibration.sample.len(),
            percent(self.share(Trial::is_right)),
            self.calibration_error(),
        )
    }

    /// Returns the threshold of a certified policy, and its shares kept, lost and sent upstream.
    fn figures(&self, budget: f64, certified: OperatingPoint) -> [String; 4] {
        let Point { kept, loss } = self.point_at_budget(budget);
        let sent_upstream = 1.0 - kept + kept * certified.audited;
        [
            format!("{:.4}", certified.threshold),
            percent(kept),
            percent(loss),
            percent(sent_upstream),
        ]
    }

    pub fn page(&self) -> String {
        let curve = self.curve();
        format!(
            include_str!("calibration.html"),
            instructions = escaped(self.instructions),
            grid = (0..=GRID_STEPS).map(grid_lines).collect::<String>(),
            kept = polyline(&curve, |point| point.kept),
            escalated = polyline(&curve, |point| 1.0 - point.kept),
            marks = self.policy_marks(),
            summary = escaped(&self.text()),
        )
    }

    /// Lowers the threshold step by step, until the loss leaves the chart.
    fn curve(&self) -> Vec<Point> {
        let sample = &self.calibration.sample;
        let mut thresholds: Vec<f64> = sample.iter().map(|trial| trial.probability).collect();
        thresholds.sort_by(|a, b| b.total_cmp(a));

        let stride = thresholds.len().div_ceil(CURVE_POINTS).max(1);
        thresholds
            .iter()
            .step_by(stride)
            .chain(thresholds.last())
            .map(|&threshold| self.point_if_kept(|trial| trial.probability >= threshold))
            .take_while(|point| point.loss <= MAX_LOSS_SHOWN)
            .collect()
    }

    fn policy_marks(&self) -> String {
        let mut marks = String::new();
        for (name, policy) in POLICIES {
            let budget = max_loss_of(policy);
            if self.calibration.operating_point(budget).is_err() {
                continue;
            }
            let point = self.point_at_budget(budget);
            let (x, y) = pixel(point.loss, point.kept);
            marks += &format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4"/>"#);
            marks += &format!(r#"<text x="{x:.1}" y="{y:.1}" dx="8" dy="14">{name}</text>"#);
        }
        marks
    }
}

fn shortfall_note(policy: &str, shortfall: Shortfall) -> String {
    let Shortfall {
        answer,
        rows,
        needed,
    } = shortfall;
    let which = match answer {
        Some(answer) => format!(" with the label {answer:?}, and there are {rows}"),
        None => String::new(),
    };
    format!("To certify {policy} takes {needed} held-out rows{which}.\n")
}

fn pixel(loss: f64, share: f64) -> (f64, f64) {
    (loss / MAX_LOSS_SHOWN * WIDTH, (1.0 - share) * HEIGHT)
}

fn polyline(curve: &[Point], share: fn(&Point) -> f64) -> String {
    let mut coordinates = String::new();
    for point in curve {
        let (x, y) = pixel(point.loss, share(point));
        coordinates += &format!("{x:.1},{y:.1} ");
    }
    coordinates
}

/// Draws one horizontal and one vertical line of the grid, each with its label.
fn grid_lines(step: u8) -> String {
    let share = f64::from(step) / f64::from(GRID_STEPS);
    let (x, y) = pixel(share * MAX_LOSS_SHOWN, share);
    let percent = 100.0 * share;
    let loss = percent * MAX_LOSS_SHOWN;

    let lines = format!(r#"<path d="M0 {y:.0}H{WIDTH}M{x:.0} 0V{HEIGHT}"/>"#);
    let left = format!(r#"<text x="-8" y="{y:.0}" dy="4" text-anchor="end">{percent:.0}%</text>"#);
    let below =
        format!(r#"<text x="{x:.0}" y="{HEIGHT}" dy="18" text-anchor="middle">{loss:.0}%</text>"#);
    format!("{lines}{left}\n{below}")
}
