//! Shows a calibration in the terminal.

use reflexd_cascade::{Shortfall, Trial};
use reflexd_formatting::table;

use super::CalibrationReport;
use super::outcome::Certified;

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn render(report: &CalibrationReport<'_>) -> String {
    let calibration = report.calibration;
    let mut rows = Vec::new();
    let mut notes = String::new();
    for outcome in report.outcomes() {
        let [threshold, kept, loss, fee] = match outcome.result {
            Ok(certified) => figures(certified),
            Err(shortfall) => {
                notes += &shortfall_note(outcome.name, shortfall);
                ["none", "-", "-", "-"].map(str::to_owned)
            }
        };
        let budget = percent(outcome.budget);
        rows.push([outcome.name.to_owned(), budget, threshold, kept, loss, fee]);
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
        report.rows,
        calibration.sample.len(),
        percent(report.share(Trial::is_right)),
        report.calibration_error(),
    )
}

/// Returns the threshold of a certified policy, and its shares kept, lost and sent upstream.
fn figures(certified: Certified) -> [String; 4] {
    [
        format!("{:.4}", certified.threshold),
        percent(certified.shares.kept),
        percent(certified.shares.loss),
        percent(certified.sent_upstream()),
    ]
}

fn shortfall_note(policy: &str, shortfall: Shortfall<'_>) -> String {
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
