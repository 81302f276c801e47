//! Works out the figures of a replay.

use std::time::Duration;

use super::agent::Outcome;
use crate::client::stream::Reply;
use crate::costs::{MILLION, Prices, total_fee};
use crate::report::figures::Figure;
use crate::report::row::Row;
use crate::usage::Usage;

pub(super) fn row(outcomes: &[Outcome], wall: Duration, prices: Prices) -> Row {
    let seconds = wall.as_secs_f64();
    let requests = replies(outcomes).count() as f64;
    let short_replies = replies(outcomes).filter(|reply| reply.is_short).count();
    let usage: Usage = replies(outcomes).map(|reply| reply.usage).sum();
    let tasks_done = outcomes
        .iter()
        .filter(|outcome| outcome.error.is_none())
        .count() as f64;

    let mut row = Row::new("agents");
    row.set(Figure::Wall, seconds);
    row.set(Figure::Tasks, tasks_done);
    row.set(Figure::Requests, requests);
    row.set(Figure::Failures, outcomes.len() as f64 - tasks_done);
    set_latencies(&mut row, outcomes);

    row.set(Figure::ShortReplies, short_replies as f64);
    row.set(Figure::PromptTokens, usage.prompt as f64);
    row.set(Figure::OutputTokens, usage.output as f64);
    row.set(Figure::HitRate, usage.hit_rate());
    row.set(Figure::RequestRate, requests / seconds);
    row.set(Figure::PromptRate, usage.prompt as f64 / seconds);
    row.set(Figure::OutputRate, usage.output as f64 / seconds);

    let fee = total_fee(replies(outcomes).map(|reply| reply.fee_usd));
    let million_tokens = (usage.prompt + usage.output) as f64 / MILLION;
    row.set(Figure::Fee, fee);
    if let Some(usd) = prices.total_cost(wall, fee) {
        let usd_per_output_token = usd / usage.output as f64;
        row.set(Figure::UsdPerMillion, usd / million_tokens);
        row.set(Figure::UsdPerMillionOutput, usd_per_output_token * MILLION);
        row.set(Figure::UsdPerTask, usd / tasks_done);
    }
    if let Some(usd) = prices.upstream_cost(usage) {
        row.set(Figure::UpstreamUsdPerMillion, usd / million_tokens);
        row.set(Figure::UpstreamUsdPerTask, usd / tasks_done);
    }
    row
}

fn replies(outcomes: &[Outcome]) -> impl Iterator<Item = &Reply> {
    outcomes.iter().flat_map(|outcome| &outcome.replies)
}

fn set_latencies(row: &mut Row, outcomes: &[Outcome]) {
    let all_turns = replies(outcomes).map(Reply::time_to_first_token);
    let first_turns = outcomes
        .iter()
        .filter_map(|outcome| outcome.replies.first())
        .map(Reply::time_to_first_token);
    let later_turns = outcomes
        .iter()
        .flat_map(|outcome| outcome.replies.iter().skip(1))
        .map(Reply::time_to_first_token);
    row.set_percentiles(Figure::FIRST_TOKEN, all_turns);
    row.set_median(Figure::OpeningFirstToken, first_turns);
    row.set_median(Figure::FollowUpFirstToken, later_turns);

    let between_tokens = replies(outcomes).flat_map(Reply::inter_token_latencies);
    let per_token = replies(outcomes).filter_map(Reply::time_per_output_token);
    row.set_percentiles(Figure::BETWEEN_TOKENS, between_tokens);
    row.set_median(Figure::TimePerToken, per_token);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task_of_the_example() -> Outcome {
        let mut reply = Reply::default();
        reply.usage = Usage {
            prompt: 95_000,
            cached: Some(90_000),
            output: 5_000,
        };
        reply.fee_usd = Some(0.005);
        Outcome {
            replies: vec![reply],
            error: None,
        }
    }

    /// `docs/bench.md` gives these inputs and the two costs of a task. The costs of a million
    /// tokens are worked out only here.
    #[test]
    fn costs_match_the_example_in_the_manual() {
        let outcomes: Vec<Outcome> = (0..10).map(|_| task_of_the_example()).collect();
        let prices = Prices {
            machine_usd_per_hour: Some(2.0),
            upstream_prices: Some("3,0.3,15".parse().unwrap()),
        };

        let row = row(&outcomes, Duration::from_secs(90), prices);
        for (figure, expected) in [
            (Figure::UsdPerMillion, 0.10),
            (Figure::UsdPerMillionOutput, 2.00),
            (Figure::UsdPerTask, 0.01),
            (Figure::UpstreamUsdPerMillion, 1.17),
            (Figure::UpstreamUsdPerTask, 0.117),
        ] {
            let actual = row.get(figure).unwrap();
            assert!((actual - expected).abs() < 1e-12, "{figure:?}: {actual}");
        }
    }
}
