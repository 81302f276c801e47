//! Every chart that a page can have: what it shows, in plain words, and which way is better.

use reflexd_formatting::Better::{self, Higher, Lower};

use super::units::Unit::{self, Dollars, Milliseconds, PerSecond, Seconds, Share};
use crate::report::figures::Figure;

pub(super) struct Measure {
    pub(super) title: &'static str,
    pub(super) meaning: &'static str,
    pub(super) unit: Unit,
    pub(super) better: Better,
    /// The figures that share the chart's axis, each with the label that sets it apart.
    pub(super) figures: &'static [(Figure, &'static str)],
}

impl Measure {
    /// Each run measures its own ceilings, so their shares cannot rank runs.
    pub(super) fn is_share_of_ceiling(&self) -> bool {
        matches!(
            self.figures,
            [(
                Figure::PrefillArithmetic | Figure::DecodeArithmetic | Figure::DecodeBandwidth,
                _
            )]
        )
    }
}

const P50: &str = "Typical (half were within)";
const P90: &str = "Slow (90% were within)";
const P99: &str = "Very slow (99% were within)";

const PROVIDER_ESTIMATE: &str = "An estimate for as many tokens, at the prices that were given \
                                 for a provider's model. It has its own scale.";

/// Each mode has only some of these. Those that its finding rests on come first.
pub(super) const MEASURES: &[Measure] = &[
    Measure {
        title: "Reading prompts (prefill)",
        meaning: "How fast the server takes in new prompt text, over all requests together.",
        unit: PerSecond("tokens read per second"),
        better: Higher,
        figures: &[(Figure::PrefillRate, "")],
    },
    Measure {
        title: "Writing replies (decode)",
        meaning: "How fast the server writes, over all requests together.",
        unit: PerSecond("tokens written per second"),
        better: Higher,
        figures: &[(Figure::DecodeRate, "")],
    },
    Measure {
        title: "Right answers (accuracy)",
        meaning: "The answers that match the known right one. In brackets is the likely range on \
                  more decisions of this kind (95% confidence). A run does not record how many \
                  answers there were to choose from, so the score of guessing is unknown.",
        unit: Share("percent of answered decisions"),
        better: Higher,
        figures: &[(Figure::Accuracy, "")],
    },
    Measure {
        title: "Wait for a decision (latency)",
        meaning: "From sending a decision to having its answer.",
        unit: Milliseconds,
        better: Lower,
        figures: &[
            (Figure::Latency50, P50),
            (Figure::Latency90, P90),
            (Figure::Latency99, P99),
        ],
    },
    Measure {
        title: "Answered locally",
        meaning: "The decisions that the server did not pass to a paid upstream model. More is \
                  cheaper, and is better only while the answers stay right.",
        unit: Share("percent of answered decisions"),
        better: Higher,
        figures: &[(Figure::Kept, "")],
    },
    Measure {
        title: "Right among the local answers",
        meaning: "The accuracy of only those decisions that the server answered by itself, with \
                  their number and the likely range.",
        unit: Share("percent of local answers"),
        better: Higher,
        figures: &[(Figure::KeptAccuracy, "")],
    },
    Measure {
        title: "Total time",
        meaning: "From the first request to the end of the last. Work that fails ends early, \
                  which shortens it.",
        unit: Seconds,
        better: Lower,
        figures: &[(Figure::Wall, "")],
    },
    Measure {
        title: "Wait for a reply to start",
        meaning: "From sending a request to the first token of its reply.",
        unit: Milliseconds,
        better: Lower,
        figures: &[
            (Figure::FirstToken50, P50),
            (Figure::FirstToken90, P90),
            (Figure::FirstToken99, P99),
        ],
    },
    Measure {
        title: "Wait on first and later turns",
        meaning: "The typical (median) wait for a reply to start. A later turn repeats the \
                  conversation so far, which a server with a cache need not read again.",
        unit: Milliseconds,
        better: Lower,
        figures: &[
            (Figure::OpeningFirstToken, "First turn"),
            (Figure::FollowUpFirstToken, "Later turns"),
        ],
    },
    Measure {
        title: "Wait after a new prompt",
        meaning: "The typical (median) wait for a reply to start, when there is a new prompt to \
                  read first.",
        unit: Milliseconds,
        better: Lower,
        figures: &[(Figure::ColdFirstToken, "")],
    },
    Measure {
        title: "Wait after a known prompt",
        meaning: "The typical (median) wait for a reply to start, when the server has seen all \
                  but one token of the prompt before.",
        unit: Milliseconds,
        better: Lower,
        figures: &[(Figure::CachedFirstToken, "")],
    },
    Measure {
        title: "Time to write a token",
        meaning: "The average within a typical (median) reply, once it has started.",
        unit: Milliseconds,
        better: Lower,
        figures: &[(Figure::TimePerToken, "")],
    },
    Measure {
        title: "Prompt text reused (cache hits)",
        meaning: "The prompt tokens that the server says it remembered from earlier requests, and \
                  did not compute again.",
        unit: Share("percent of prompt tokens"),
        better: Higher,
        figures: &[(Figure::HitRate, "")],
    },
    Measure {
        title: "Pauses within a reply",
        meaning: "The gaps between one piece of a reply and the next. Long ones are seen as \
                  stutter. A server that sends several tokens at once has fewer, longer gaps.",
        unit: Milliseconds,
        better: Lower,
        figures: &[
            (Figure::Between50, P50),
            (Figure::Between90, P90),
            (Figure::Between99, P99),
        ],
    },
    Measure {
        title: "Requests served",
        meaning: "The answered requests, divided by the total time.",
        unit: PerSecond("requests per second"),
        better: Higher,
        figures: &[(Figure::RequestRate, "")],
    },
    Measure {
        title: "Prompt text served",
        meaning: "All prompt tokens, reused ones included, divided by the total time.",
        unit: PerSecond("prompt tokens per second"),
        better: Higher,
        figures: &[(Figure::PromptRate, "")],
    },
    Measure {
        title: "Reply text written",
        meaning: "The tokens of all replies, divided by the total time.",
        unit: PerSecond("reply tokens per second"),
        better: Higher,
        figures: &[(Figure::OutputRate, "")],
    },
    Measure {
        title: "Arithmetic used in reading",
        meaning: "How near reading prompts comes to the ceiling: the fastest that the device was \
                  measured to multiply. Each run has its own ceiling, so a faster run can use a \
                  smaller share.",
        unit: Share("percent of the arithmetic ceiling"),
        better: Higher,
        figures: &[(Figure::PrefillArithmetic, "")],
    },
    Measure {
        title: "Memory speed used in writing",
        meaning: "How near writing replies comes to the run's own ceiling: the fastest that its \
                  device was measured to read memory. A model that fits the processor's cache \
                  can pass 100%.",
        unit: Share("percent of the memory ceiling"),
        better: Higher,
        figures: &[(Figure::DecodeBandwidth, "")],
    },
    Measure {
        title: "Arithmetic used in writing",
        meaning: "How near writing replies comes to the run's own ceiling for arithmetic. With few \
                  requests at once, memory is usually the limit instead.",
        unit: Share("percent of the arithmetic ceiling"),
        better: Higher,
        figures: &[(Figure::DecodeArithmetic, "")],
    },
    Measure {
        title: "Upstream fees",
        meaning: "What the server says it paid to an upstream, a larger model elsewhere, for \
                  these answers. Not counted are its spot checks, in which it also pays the \
                  upstream to check some local answers.",
        unit: Dollars("US dollars for the whole run"),
        better: Lower,
        figures: &[(Figure::Fee, "")],
    },
    Measure {
        title: "Fees against the upstream alone",
        meaning: "At 100%, the server paid as much as sending every decision upstream cost. Its \
                  spot checks cost extra.",
        unit: Share("percent of the fees of the upstream alone"),
        better: Lower,
        figures: &[(Figure::FeeShare, "")],
    },
    // The costs as run would vanish on the axis of a provider's, so each has its own chart.
    Measure {
        title: "Cost of a task, as run",
        meaning: "The machine's time, at the hourly price that was given, and any fees. A task \
                  is one conversation, or one decision.",
        unit: Dollars("US dollars per task"),
        better: Lower,
        figures: &[(Figure::UsdPerTask, "")],
    },
    Measure {
        title: "Cost of a task at a provider",
        meaning: PROVIDER_ESTIMATE,
        unit: Dollars("US dollars per task"),
        better: Lower,
        figures: &[(Figure::UpstreamUsdPerTask, "")],
    },
    Measure {
        title: "Cost of a million tokens, as run",
        meaning: "The machine's time and any fees. Prompts and replies are counted together.",
        unit: Dollars("US dollars per million tokens"),
        better: Lower,
        figures: &[(Figure::UsdPerMillion, "")],
    },
    Measure {
        title: "Cost of a million tokens at a provider",
        meaning: PROVIDER_ESTIMATE,
        unit: Dollars("US dollars per million tokens"),
        better: Lower,
        figures: &[(Figure::UpstreamUsdPerMillion, "")],
    },
    Measure {
        title: "Cost of reading",
        meaning: "The machine's time for new prompt text, at the hourly price that was given.",
        unit: Dollars("US dollars per million tokens read"),
        better: Lower,
        figures: &[(Figure::UsdPerMillionPrefilled, "")],
    },
    Measure {
        title: "Cost of writing",
        meaning: "The machine's time, at the hourly price that was given, and any fees, divided \
                  among the replies' tokens alone.",
        unit: Dollars("US dollars per million tokens written"),
        better: Lower,
        figures: &[(Figure::UsdPerMillionOutput, "")],
    },
];

/// These say how much work was done. Neither way is better, so they are told and not charted.
pub(super) const TOTALS: [(Figure, &str); 6] = [
    (Figure::Tasks, "tasks finished"),
    (Figure::Failures, "tasks failed"),
    (Figure::Requests, "requests answered"),
    (Figure::ShortReplies, "replies that ended early"),
    (Figure::PromptTokens, "prompt tokens"),
    (Figure::OutputTokens, "reply tokens"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_figure_is_on_the_page_once() {
        let charted = MEASURES.iter().flat_map(|measure| measure.figures);
        let shown: Vec<Figure> = charted.chain(&TOTALS).map(|(figure, _)| *figure).collect();
        for figure in Figure::ALL {
            let times = shown.iter().filter(|other| *other == figure).count();
            assert_eq!(times, 1, "{figure:?}");
        }
    }
}
