//! Every figure that a run can give: its key in JSON, its label and its unit.

use reflexd_formatting::rounded;

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Count,
    Number,
    Share,
    Dollars,
}

/// Defines `Figure` from lines of `Variant: "key", "label", Unit;`.
macro_rules! figures {
    ($($name:ident: $key:literal, $label:literal, $unit:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Figure {
            $($name,)*
        }

        impl Figure {
            /// All figures, in the order in which they are shown.
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];

            /// Its name in a saved run, which is a released format.
            pub(super) fn key(self) -> &'static str {
                match self {
                    $(Self::$name => $key,)*
                }
            }

            pub(super) fn label(self) -> &'static str {
                match self {
                    $(Self::$name => $label,)*
                }
            }

            pub(super) fn unit(self) -> Unit {
                match self {
                    $(Self::$name => Unit::$unit,)*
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
    UsdPerMillionPrefilled: "usd_per_million_prefilled_tokens",
        "Cost of a million new prompt tokens", Dollars;
    UsdPerMillionOutput: "usd_per_million_output_tokens",
        "Cost of a million output tokens", Dollars;
    UsdPerTask: "usd_per_task", "Cost of a task", Dollars;
    UpstreamUsdPerMillion: "upstream_usd_per_million_tokens",
        "A million tokens at upstream prices", Dollars;
    UpstreamUsdPerTask: "upstream_usd_per_task", "A task at upstream prices", Dollars;
}

/// The 50th, 90th and 99th percentiles of one kind of time.
pub(crate) type Percentiles = [Figure; 3];

impl Figure {
    pub(crate) const FIRST_TOKEN: Percentiles =
        [Self::FirstToken50, Self::FirstToken90, Self::FirstToken99];
    pub(crate) const BETWEEN_TOKENS: Percentiles =
        [Self::Between50, Self::Between90, Self::Between99];
    pub(crate) const LATENCY: Percentiles = [Self::Latency50, Self::Latency90, Self::Latency99];

    pub(super) fn format(self, value: f64) -> String {
        match self.unit() {
            Unit::Count => format!("{value:.0}"),
            Unit::Number => rounded(value),
            Unit::Share => format!("{:.1}%", 100.0 * value),
            Unit::Dollars => format!("${}", rounded(value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_every_key() {
        let manual = std::fs::read_to_string("../../docs/bench.md").unwrap();
        for figure in Figure::ALL {
            // The manual lists only the median of each set of percentiles.
            let key = figure.key().replace("p90", "p50").replace("p99", "p50");
            assert!(manual.contains(&format!("`{key}`")), "{key}");
        }
    }
}
