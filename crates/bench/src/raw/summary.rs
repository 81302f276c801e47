//! Works out the figures for one depth and batch size.

use std::time::Duration;

use super::roofline::Roofline;
use super::{Case, CaseTimings, Timings};
use crate::client::stream::Reply;
use crate::costs::{MILLION, Prices};
use crate::report::figures::Figure;
use crate::report::row::{Row, percentile};
use crate::usage::Usage;

/// The figures that prefill and decode both have, under their own names.
struct PhaseFigures {
    rate: Figure,
    first_token: Figure,
    cost: Figure,
}

const PREFILL: PhaseFigures = PhaseFigures {
    rate: Figure::PrefillRate,
    first_token: Figure::ColdFirstToken,
    cost: Figure::UsdPerMillionPrefilled,
};

const DECODE: PhaseFigures = PhaseFigures {
    rate: Figure::DecodeRate,
    first_token: Figure::CachedFirstToken,
    cost: Figure::UsdPerMillionOutput,
};

pub(super) fn row(
    case: Case,
    timings: &CaseTimings,
    prices: Prices,
    roofline: Option<&Roofline>,
) -> Row {
    let CaseTimings { prefill, decode } = timings;
    let mut row = Row::new(&case.name());

    let prefill_tokens = case.batch * case.prompt_tokens;
    let decode_tokens = case.batch * case.output_tokens;
    set_phase(&mut row, PREFILL, prefill, prefill_tokens, prices);
    set_phase(&mut row, DECODE, decode, decode_tokens, prices);

    let latencies = decode.replies.iter().flat_map(Reply::inter_token_latencies);
    row.set_percentiles(Figure::BETWEEN_TOKENS, latencies);
    if case.depth > 0 {
        let usage: Usage = decode.replies.iter().map(|reply| reply.usage).sum();
        row.set(Figure::HitRate, usage.hit_rate());
    }
    if let Some(roofline) = roofline {
        set_shares_of_ceilings(&mut row, case, timings, roofline);
    }
    row
}

fn median_wall(timings: &Timings) -> Duration {
    percentile(&timings.walls, 50).unwrap_or_default()
}

/// `tokens` counts those of the whole batch, in one run.
fn set_phase(
    row: &mut Row,
    figures: PhaseFigures,
    timings: &Timings,
    tokens: usize,
    prices: Prices,
) {
    let wall = median_wall(timings);
    let first_tokens = timings.replies.iter().map(Reply::time_to_first_token);
    row.set(figures.rate, tokens as f64 / wall.as_secs_f64());
    row.set_median(figures.first_token, first_tokens);
    if let Some(usd) = prices.machine_cost(wall) {
        row.set(figures.cost, usd / tokens as f64 * MILLION);
    }
}

fn set_shares_of_ceilings(row: &mut Row, case: Case, timings: &CaseTimings, roofline: &Roofline) {
    let prompt_positions = case.depth..case.depth + case.prompt_tokens;
    let prefill_s = median_wall(&timings.prefill).as_secs_f64();
    let arithmetic_s = case.batch as f64 * roofline.arithmetic_s(prompt_positions, 1);
    row.set(Figure::PrefillArithmetic, arithmetic_s / prefill_s);

    let reply_positions = case.depth..case.depth + case.output_tokens;
    let decode_s = median_wall(&timings.decode).as_secs_f64();
    let reading_s = roofline.reading_s(reply_positions.clone(), case.batch, case.shared_tokens);
    let arithmetic_s =
        case.batch as f64 * roofline.arithmetic_s(reply_positions, case.output_tokens);
    row.set(Figure::DecodeBandwidth, reading_s / decode_s);
    row.set(Figure::DecodeArithmetic, arithmetic_s / decode_s);
}
