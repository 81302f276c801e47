//! Works out the figures of a run of decisions.

use std::time::Duration;

use reflexd_wire::decisions::LabelledRow;

use super::ask::Answer;
use crate::client::errors::RequestError;
use crate::costs::{Prices, total_fee};
use crate::report::figures::Figure;
use crate::report::row::{Row, UPSTREAM_ONLY};
use crate::usage::Usage;

// These two rough rates estimate the tokens that a provider would charge for.
const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_ANSWER: u64 = 8;

/// What came of putting every row to one model.
pub(super) struct Pass {
    pub(super) answers: Vec<Answer>,
    pub(super) errors: Vec<RequestError>,
    pub(super) wall: Duration,
}

/// The row of the model that is measured, which was asked `asked`.
pub(super) fn main_row(pass: &Pass, asked: &[LabelledRow], prices: Prices) -> Row {
    let mut row = common_figures("decisions", pass, prices);
    if let Some(usd) = prices.upstream_cost(estimated_usage(asked)) {
        row.set(Figure::UpstreamUsdPerTask, usd / asked.len() as f64);
    }
    row
}

/// The row of the upstream that `--against` names.
pub(super) fn upstream_row(pass: &Pass, mut prices: Prices) -> Row {
    // An upstream alone needs no machine, so its fees are its whole cost. If the server has no
    // prices for it, that cost is unknown.
    let is_priced = pass.answers.iter().any(|answer| answer.fee_usd > Some(0.0));
    prices.machine_usd_per_hour = if is_priced { Some(0.0) } else { None };
    common_figures(UPSTREAM_ONLY, pass, prices)
}

/// The fees of `row` as a share of what the upstream alone charged.
pub(super) fn fee_share(row: &Row, upstream_row: &Row) -> Option<f64> {
    Some(row.get(Figure::Fee)? / upstream_row.get(Figure::Fee)?)
}

fn common_figures(name: &str, pass: &Pass, prices: Prices) -> Row {
    let answers = &pass.answers;
    let answered = answers.len() as f64;
    let seconds = pass.wall.as_secs_f64();

    let mut row = Row::new(name);
    row.set(Figure::Wall, seconds);
    row.set(Figure::Tasks, answered);
    row.set(Figure::Failures, pass.errors.len() as f64);
    row.set_percentiles(Figure::LATENCY, answers.iter().map(|answer| answer.latency));
    row.set(Figure::RequestRate, answered / seconds);

    let kept = answers.iter().filter_map(|answer| answer.is_kept);
    let right = answers.iter().map(|answer| answer.is_right);
    let right_of_kept = answers
        .iter()
        .filter(|answer| answer.is_kept == Some(true))
        .map(|answer| answer.is_right);
    row.set(Figure::Kept, share_true(kept));
    row.set(Figure::Accuracy, share_true(right));
    row.set(Figure::KeptAccuracy, share_true(right_of_kept));

    let fee = total_fee(answers.iter().map(|answer| answer.fee_usd));
    row.set(Figure::Fee, fee);
    if let Some(usd) = prices.total_cost(pass.wall, fee) {
        row.set(Figure::UsdPerTask, usd / answered);
    }
    row
}

/// The share of no values is NaN, which a row leaves out.
fn share_true(values: impl Iterator<Item = bool> + Clone) -> f64 {
    let total = values.clone().count();
    let true_count = values.filter(|&value| value).count();
    true_count as f64 / total as f64
}

fn estimated_usage(rows: &[LabelledRow]) -> Usage {
    let bytes: usize = rows
        .iter()
        .map(|row| row.request.state.len() + row.request.questions[0].json.len())
        .sum();
    Usage {
        prompt: (bytes / BYTES_PER_TOKEN) as u64,
        cached: Some(0),
        output: TOKENS_PER_ANSWER * rows.len() as u64,
    }
}
