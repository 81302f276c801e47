//! Every figure that a run can give: its key in JSON, its label and its unit.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy)]
enum Unit {
    Count,
    Number,
    Share,
    Dollars,
}

macro_rules! figures {
    ($($name:ident: $key:literal, $label:literal, $unit:ident;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Figure {
            $($name,)*
        }

        impl Figure {
            /// In the order in which they are shown.
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];

            fn facts(self) -> (&'static str, &'static str, Unit) {
                match self {
                    $(Self::$name => ($key, $label, Unit::$unit),)*
                }
            }
        }
    };
}

figures! {
    Wall: "wall_s", "Wall time, s", Number;
    Tasks: "tasks", "Tasks done", Count;
    Requests: "requests", "Requests answered", Count;
    Failures: "failures", "Failures", Count;
    ShortReplies: "short_replies", "Replies that ended early", Count;
    PrefillRate: "prefill_tokens_per_s", "Prefill, tokens/s", Number;
    PrefillArithmetic: "prefill_share_of_arithmetic", "Prefill, of the arithmetic ceiling", Share;
    DecodeRate: "decode_tokens_per_s", "Decode, tokens/s", Number;
    DecodeBandwidth: "decode_share_of_bandwidth", "Decode, of the bandwidth ceiling", Share;
    DecodeArithmetic: "decode_share_of_arithmetic", "Decode, of the arithmetic ceiling", Share;
    ColdFirstToken: "cold_first_token_p50_ms", "First token of a new prompt, ms", Number;
    CachedFirstToken: "cached_first_token_p50_ms", "First token of a cached prompt, ms", Number;
    FirstToken50: "first_token_p50_ms", "First token p50, ms", Number;
    FirstToken90: "first_token_p90_ms", "First token p90, ms", Number;
    FirstToken99: "first_token_p99_ms", "First token p99, ms", Number;
    OpeningFirstToken: "opening_first_token_p50_ms", "First token of a first turn, ms", Number;
    FollowUpFirstToken: "follow_up_first_token_p50_ms", "First token of a later turn, ms", Number;
    Between50: "between_tokens_p50_ms", "Between tokens p50, ms", Number;
    Between90: "between_tokens_p90_ms", "Between tokens p90, ms", Number;
    Between99: "between_tokens_p99_ms", "Between tokens p99, ms", Number;
    TimePerToken: "time_per_token_p50_ms", "Mean time a token, p50, ms", Number;
    Latency50: "latency_p50_ms", "Latency p50, ms", Number;
    Latency90: "latency_p90_ms", "Latency p90, ms", Number;
    Latency99: "latency_p99_ms", "Latency p99, ms", Number;
    PromptTokens: "prompt_tokens", "Prompt tokens", Count;
    OutputTokens: "output_tokens", "Output tokens", Count;
    HitRate: "cache_hit_rate", "Cache hit rate", Share;
    RequestRate: "requests_per_s", "Requests/s", Number;
    PromptRate: "prompt_tokens_per_s", "Prompt tokens/s", Number;
    OutputRate: "output_tokens_per_s", "Output tokens/s", Number;
    Kept: "kept_share", "Kept local", Share;
    Accuracy: "accuracy", "Accuracy", Share;
    KeptAccuracy: "kept_accuracy", "Accuracy of those kept", Share;
    Fee: "fee_usd", "Upstream fees", Dollars;
    FeeShare: "fee_share", "Fees, of upstream only", Share;
    UsdPerMillion: "usd_per_million_tokens", "Cost of a million tokens", Dollars;
    UsdPerMillionPrefilled: "usd_per_million_prefilled_tokens", "Cost of a million new prompt tokens", Dollars;
    UsdPerMillionOutput: "usd_per_million_output_tokens", "Cost of a million output tokens", Dollars;
    UsdPerTask: "usd_per_task", "Cost of a task", Dollars;
    UpstreamUsdPerMillion: "upstream_usd_per_million_tokens", "A million tokens at upstream prices", Dollars;
    UpstreamUsdPerTask: "upstream_usd_per_task", "A task at upstream prices", Dollars;
}

const PERCENTILES: [usize; 3] = [50, 90, 99];

/// To three digits, or to the nearest whole number.
pub(super) fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        (2.0 - value.abs().log10().floor()).clamp(0.0, 10.0)
    };
    format!("{value:.*}", decimals as usize)
}

/// By nearest rank, so it is a time that was measured.
pub(crate) fn percentile(mut times: Vec<Duration>, percent: usize) -> Option<Duration> {
    times.sort_unstable();
    times
        .get((times.len() * percent).div_ceil(100).checked_sub(1)?)
        .copied()
}

impl Figure {
    pub(crate) const FIRST_TOKEN: [Self; 3] =
        [Self::FirstToken50, Self::FirstToken90, Self::FirstToken99];
    pub(crate) const BETWEEN_TOKENS: [Self; 3] =
        [Self::Between50, Self::Between90, Self::Between99];
    pub(crate) const LATENCY: [Self; 3] = [Self::Latency50, Self::Latency90, Self::Latency99];

    pub(super) fn label(self) -> &'static str {
        self.facts().1
    }

    pub(super) fn is_a_share(self) -> bool {
        matches!(self.facts().2, Unit::Share)
    }

    pub(super) fn is_a_count(self) -> bool {
        matches!(self.facts().2, Unit::Count)
    }

    pub(super) fn show(self, value: f64) -> String {
        match self.facts().2 {
            Unit::Count => format!("{value:.0}"),
            Unit::Number => rounded(value),
            Unit::Share => format!("{:.1}%", 100.0 * value),
            Unit::Dollars => format!("${}", rounded(value)),
        }
    }
}

/// The figures of one workload. Those that cannot be known are absent.
#[derive(Deserialize, Serialize)]
pub(crate) struct Row {
    pub(super) name: String,
    figures: Map<String, Value>,
}

impl Row {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            figures: Map::new(),
        }
    }

    pub(crate) fn get(&self, figure: Figure) -> Option<f64> {
        self.figures.get(figure.facts().0)?.as_f64()
    }

    pub(crate) fn set(&mut self, figure: Figure, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            let value = if figure.is_a_count() {
                Value::from(value as u64)
            } else {
                value.into()
            };
            self.figures.insert(figure.facts().0.into(), value);
        }
    }

    fn set_percentile(&mut self, figure: Figure, times: Vec<Duration>, percent: usize) {
        self.set(
            figure,
            percentile(times, percent).map(|time| 1000.0 * time.as_secs_f64()),
        );
    }

    pub(crate) fn set_median(&mut self, figure: Figure, times: impl Iterator<Item = Duration>) {
        self.set_percentile(figure, times.collect(), 50);
    }

    pub(crate) fn set_percentiles(
        &mut self,
        figures: [Figure; 3],
        times: impl Iterator<Item = Duration>,
    ) {
        let times: Vec<Duration> = times.collect();
        for (figure, percent) in figures.into_iter().zip(PERCENTILES) {
            self.set_percentile(figure, times.clone(), percent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let of = |count| {
            PERCENTILES.map(|percent| {
                percentile(
                    (1..=count).rev().map(Duration::from_secs).collect(),
                    percent,
                )
            })
        };
        let seconds = |values: [u64; 3]| values.map(|value| Some(Duration::from_secs(value)));
        assert_eq!(
            [of(200), of(3), of(1), of(0)],
            [
                seconds([100, 180, 198]),
                seconds([2, 3, 3]),
                seconds([1; 3]),
                [None; 3]
            ]
        );
    }

    #[test]
    fn the_manual_has_every_key() {
        let manual = std::fs::read_to_string("../../docs/bench.md").unwrap();
        for key in Figure::ALL
            .iter()
            .map(|figure| figure.facts().0.replace("p90", "p50").replace("p99", "p50"))
        {
            assert!(manual.contains(&format!("`{key}`")), "{key}");
        }
    }
}
