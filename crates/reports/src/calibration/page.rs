//! Shows a calibration as a page, for a reader who has not seen the manual.

use reflexd_cascade::Trial;
use reflexd_formatting::{
    Bar, BarChart, BarGroup, Better, Colour, CurveChart, Limit, Page, Point, Scale, counted,
    percent,
};

use super::advice::{RowCounts, rows_to_add};
use super::outcome::{Certified, PolicyOutcome, Shares};
use super::{CalibrationReport, finding};

/// The curve's chart ends at this loss, which is twice the loosest policy's.
const MAX_LOSS_SHOWN: f64 = 0.1;

pub(super) fn render(report: &CalibrationReport<'_>) -> String {
    let outcomes = report.outcomes();
    let tested = report.calibration.sample.len();
    let finding = finding::sentence(&outcomes, tested);
    let mut page = Page::new("reflexd calibration report", &finding);
    introduce(&mut page, report);
    if let Some(caution) = audit_caution(&outcomes) {
        page.caution(&caution);
    }

    page.heading("What each policy allows");
    page.paragraph(
        "A policy, set with --policy, is a limit on the share of all decisions that reflexd may \
         answer by itself and get wrong. It is certified once there are enough test rows to \
         guarantee that limit with 95% confidence. The guarantee holds for decisions that \
         resemble these rows, and takes their labels to be right.",
    );
    let counts = RowCounts {
        in_file: report.rows,
        tested,
        unscored: report.calibration.unscored_rows,
    };
    page.terms(
        &outcomes
            .each_ref()
            .map(|outcome| policy_term(outcome, counts)),
    );
    if outcomes.iter().any(|outcome| outcome.result.is_ok()) {
        page.bar_charts(&policy_charts(&outcomes));
    }
    if outcomes.iter().any(|outcome| outcome.result.is_err()) {
        page.paragraph(
            "To certify more, add labelled rows and calibrate again. More rows do not ensure \
             that more answers are kept. A running server also gathers rows from the upstream's \
             answers.",
        );
    }

    if tested > 0 {
        page.heading("The trade-off");
        page.curve_chart(&curve_chart(report, &outcomes));
        page.heading("What answers, and how well");
        page.terms(&scorer_terms(report));
    }
    page.finish()
}

fn introduce(page: &mut Page, report: &CalibrationReport<'_>) {
    let calibration = report.calibration;
    page.paragraph(&format!(
        "The question: “{}” (from {}, calibrated at {})",
        report.instructions, report.file_name, report.time
    ));
    page.paragraph(&format!(
        "Each time this question is asked is a decision. reflexd answers by itself when it is \
         sure enough, and otherwise pays a larger model, called the upstream. To find how sure \
         is enough, it was given {} with the right answer, or label, in each. It held {} of them \
         back from learning, as test rows.",
        counted(report.rows, "row"),
        calibration.sample.len()
    ));
    if calibration.unscored_rows > 0 {
        page.caution(&format!(
            "The test leaves out {} that the local model found too long.",
            counted(calibration.unscored_rows, "row")
        ));
    }
}

/// The finding's share would otherwise be taken for the share of the fees that is saved.
fn audit_caution(outcomes: &[PolicyOutcome<'_>]) -> Option<String> {
    let default = outcomes.iter().find(|outcome| outcome.is_default)?;
    let certified = default.certified()?;
    default.is_useful().then(|| {
        format!(
            "The saving is smaller at first. To keep its guarantee, reflexd also sends some of its \
             own answers upstream as spot checks, so the default policy would start by paying for \
             {} of decisions.",
            percent(certified.sent_upstream())
        )
    })
}

fn policy_term(outcome: &PolicyOutcome<'_>, counts: RowCounts) -> (String, String) {
    let default = if outcome.is_default {
        " (the default)"
    } else {
        ""
    };
    let limit = percent(outcome.budget);
    let term = format!("{}{default}: at most {limit} wrong", outcome.name);
    let text = match &outcome.result {
        Err(shortfall) => format!(
            "Not certified. It {}. {}",
            finding::need(shortfall),
            rows_to_add(shortfall, counts)
        ),
        Ok(certified) if certified.shares.kept == 0.0 => {
            "Of no use yet. It meets the limit only by answering nothing.".into()
        }
        Ok(certified) if !outcome.is_useful() => format!(
            "Of little use yet. It meets the limit, but {}.",
            finding::answered_only(certified.shares, counts.tested)
        ),
        Ok(certified) => format!(
            "Certified. {} At first {} of decisions would still reach the upstream, spot checks \
             included.",
            threshold_rule(certified.threshold),
            percent(certified.sent_upstream())
        ),
    };
    (term, text)
}

fn threshold_rule(threshold: f64) -> String {
    if threshold == 0.0 {
        "reflexd keeps its own answer however unsure it is.".into()
    } else if threshold > 1.0 {
        "reflexd keeps only some kinds of answer, and never the others.".into()
    } else {
        format!("reflexd keeps any answer whose confidence, from 0 to 1, reaches {threshold:.4}.")
    }
}

fn policy_charts(outcomes: &[PolicyOutcome<'_>]) -> [BarChart<'static>; 3] {
    let chart = |title, meaning, better, scale, value: fn(Certified) -> f64| BarChart {
        title,
        meaning,
        better: Some(better),
        scale,
        unit: "percent of all test rows",
        groups: vec![policy_bars(outcomes, value)],
    };
    [
        chart(
            "Answered by reflexd itself",
            "These need not wait for the upstream. A running server also passes on input that \
             is unlike any it has seen, so it may keep fewer.",
            Better::Higher,
            Scale::Share,
            |certified| certified.shares.kept,
        ),
        chart(
            "Answered by reflexd, and wrong",
            "This is the loss, which a policy limits. It is a share of all rows, so the share \
             among reflexd's own answers can be higher.",
            Better::Lower,
            Scale::SmallShare,
            |certified| certified.shares.loss,
        ),
        chart(
            "Paid for upstream",
            "The decisions that are passed on, and audits: random spot checks of reflexd's own \
             answers. Audits become rarer as evidence grows.",
            Better::Lower,
            Scale::Share,
            Certified::sent_upstream,
        ),
    ]
}

fn policy_bars(outcomes: &[PolicyOutcome<'_>], value: fn(Certified) -> f64) -> BarGroup {
    let mut bars = Vec::new();
    for (index, outcome) in outcomes.iter().enumerate() {
        let value = outcome.certified().map(value);
        bars.push(Bar {
            label: format!("{} (limit {})", outcome.name, percent(outcome.budget)),
            colour: Colour(index),
            value,
            text: value.map_or_else(|| "not certified".into(), percent),
        });
    }
    let label = String::new();
    BarGroup { label, bars }
}

fn point(shares: Shares) -> Point {
    Point {
        x: shares.kept,
        y: shares.loss,
    }
}

fn curve_chart(
    report: &CalibrationReport<'_>,
    outcomes: &[PolicyOutcome<'_>],
) -> CurveChart<'static> {
    let has_ring = outcomes.iter().any(|outcome| outcome.result.is_ok());
    let meaning = if has_ring {
        "The solid line follows the test rows as reflexd keeps ever less certain answers, up to \
         the chart's edge. A ring marks where a certified policy stops: under its dashed limit, \
         since a test can be lucky."
    } else {
        "The solid line follows the test rows as reflexd keeps ever less certain answers, up to \
         the chart's edge. The dashed lines are the policies' limits, of which none is certified."
    };
    CurveChart {
        title: "Mistakes against the share answered",
        meaning,
        better: "Lower and further right is better ↘",
        x_unit: "Answered by reflexd itself, percent of test rows",
        y_unit: "Answered by reflexd and wrong, percent of test rows",
        y_max: MAX_LOSS_SHOWN,
        points: report.curve().into_iter().map(point).collect(),
        limits: outcomes.iter().enumerate().map(limit).collect(),
    }
}

fn limit((index, outcome): (usize, &PolicyOutcome<'_>)) -> Limit {
    let name = outcome.name;
    let mark = outcome.certified().map(|Certified { shares, .. }| {
        let kept = percent(shares.kept);
        let loss = percent(shares.loss);
        (
            point(shares),
            format!("{name}: {kept} answered, {loss} wrong"),
        )
    });
    Limit {
        label: format!("{name} limit\u{a0}{}", percent(outcome.budget)),
        colour: Colour(index),
        y: outcome.budget,
        mark,
    }
}

fn scorer_terms(report: &CalibrationReport<'_>) -> [(String, String); 4] {
    let scorer = match report.calibration.inputs {
        None => {
            "The local language model, as it is. No better classifier was learned. To learn one, \
             reflexd needs about 100 rows besides the test rows, and every row must offer the \
             same answers to choose from."
        }
        Some("encoder") => {
            "A small classifier, called a head, that was learned from the other rows. It reads \
             the text through an encoder, a small model that turns meaning into numbers."
        }
        Some(_) => {
            "A small classifier, called a head, that was learned from the other rows. It \
             corrects what the local language model makes of the text."
        }
    };
    let accuracy = percent(report.share(Trial::is_right));
    let gap = 100.0 * report.calibration_error();
    [
        ("What answers".to_owned(), scorer),
        (
            format!("Accuracy: {accuracy}"),
            "The share of test rows that it gets right if it must answer them all. \
             Higher is better.",
        ),
        (
            format!("Calibration error: {gap:.1} percentage points"),
            "The average gap between how sure it says it is and how often it is right. \
             Lower is better.",
        ),
        (
            format!("Id: {}", report.calibration.id),
            "The name under which this result is stored. Each API key gets a copy with an id of \
             its own.",
        ),
    ]
    .map(|(term, text)| (term, text.to_owned()))
}
