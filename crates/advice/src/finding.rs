//! One thing to change, and the sums that lead to it.

use std::ops::{AddAssign, Mul};

use serde::Serialize;

const EXAMPLE_RUNS: usize = 3;
const EXCERPT_BYTES: usize = 160;

/// Clients depend on the names of these fields, and of the kinds.
#[derive(Serialize)]
pub(crate) struct Finding {
    pub(crate) kind: Kind,
    pub(crate) key: String,
    pub(crate) task: Option<String>,
    pub(crate) summary: String,
    pub(crate) evidence: String,
    pub(crate) cure: &'static str,
    pub(crate) tokens: u64,
    pub(crate) usd: Option<f64>,
    /// A few in which it can be seen.
    pub(crate) runs: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    ChangingText,
    ShuffledTools,
    UnusedTools,
    RepeatedCalls,
    FailingCalls,
    OutsizeResults,
    DecisionAsChat,
    NeedlessEscalation,
    NeedlessUpstream,
    UnansweredCalls,
    RejectedDrafts,
}

impl Kind {
    fn cure(self) -> &'static str {
        match self {
            Self::ChangingText => {
                "Move that text to the end of the newest message, or keep it fixed."
            }
            Self::ShuffledTools => "Send the tools in one order, such as by name.",
            Self::UnusedTools => "Stop offering them, or test a playbook with `hide_tools`.",
            Self::RepeatedCalls => {
                "Unless the calls are for their effect, tell the agent to use the result it has."
            }
            Self::FailingCalls => "Repair the tool or its description, or stop offering it.",
            Self::OutsizeResults => "Have the tool cut, filter or page its results.",
            Self::DecisionAsChat => {
                "Ask with `model: auto` and a JSON schema of those answers, or use /v1/decisions. \
                 The judge then learns the question, and keeps what it is sure of."
            }
            Self::NeedlessEscalation => "Give these turns a looser policy, such as `fast`.",
            Self::NeedlessUpstream => {
                "Ask for `auto` or `local` in some of these runs, and compare the rewards."
            }
            Self::UnansweredCalls => {
                "`reflexd journal --jsonl` has the causes. If clients leave, raise their timeout."
            }
            Self::RejectedDrafts => {
                "Ask for the upstream by name, or serve a stronger local model."
            }
        }
    }
}

/// What a change would save.
#[derive(Clone, Copy)]
pub(crate) struct Stake {
    pub(crate) tokens: f64,
    /// It is `None` if a tier has no prices.
    pub(crate) usd: Option<f64>,
}

impl Default for Stake {
    fn default() -> Self {
        Self {
            tokens: 0.0,
            usd: Some(0.0),
        }
    }
}

impl AddAssign for Stake {
    fn add_assign(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.usd = self.usd.zip(other.usd).map(|(one, more)| one + more);
    }
}

impl Mul<f64> for Stake {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            tokens: self.tokens * factor,
            usd: self.usd.map(|usd| usd * factor),
        }
    }
}

/// The cases of one kind of waste.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) count: usize,
    pub(crate) stake: Stake,
    runs: Vec<String>,
}

impl Tally {
    pub(crate) fn add(&mut self, run: &str, stake: Stake) {
        self.count += 1;
        self.stake += stake;
        if self.runs.len() < EXAMPLE_RUNS && !self.runs.iter().any(|known| known == run) {
            self.runs.push(run.to_owned());
        }
    }

    pub(crate) fn finding(&self, kind: Kind, summary: String, evidence: String) -> Finding {
        Finding {
            runs: self.runs.clone(),
            ..Finding::new(kind, summary, evidence, self.stake)
        }
    }
}

impl Finding {
    pub(crate) fn new(kind: Kind, summary: String, evidence: String, stake: Stake) -> Self {
        Self {
            kind,
            key: String::new(),
            task: None,
            summary,
            evidence,
            cure: kind.cure(),
            tokens: stake.tokens.round() as u64,
            usd: stake.usd,
            runs: Vec::new(),
        }
    }
}

/// The start of a run's text, in quotes and on one line.
pub(crate) fn excerpt(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(EXCERPT_BYTES)];
    let more = if start.len() < text.len() { "…" } else { "" };
    let line = start.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("“{line}{more}”")
}
