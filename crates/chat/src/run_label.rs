//! Where a request stands in its run, its playbook, and what it was told of earlier runs.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct RunLabel {
    /// The name that the client gave the run, or one that the server made up.
    pub run: String,
    pub task: Option<String>,
    /// The request's number in the run, from one.
    pub step: u32,
    /// There is one if recall is on for the request.
    pub recall: Option<Box<RecallReport>>,
    /// There is none for the plain harness.
    pub playbook: Option<Box<PlaybookLabel>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlaybookLabel {
    pub name: String,
    pub version: u32,
    /// Why this request's prompt lacks the instructions, if it does.
    pub skipped: Option<Skipped>,
}

/// Clients depend on these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Skipped {
    /// It is a decision, a text completion, or a question that a harness asks beside its task.
    SideRequest,
    /// They draw on text that this request must not carry.
    Withheld,
    NoRoom,
    /// They were to be written just in time, and that failed.
    NotWritten,
}

/// A reply has this as `reflexd.recall`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RecallReport {
    pub status: RecallStatus,
    /// The runs that the briefing drew on, with the most similar first.
    pub runs: Vec<String>,
    /// `LOCAL` or an upstream's name, if a curator was asked.
    pub curator: Option<String>,
    /// What the run's one briefing cost. It is `None` for an upstream without prices.
    pub cost_usd: Option<f64>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// Clients and stored runs depend on these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecallStatus {
    Briefed,
    NothingSimilar,
    Failed,
    /// The run has already been answered without a briefing.
    TooLate,
    /// The run has a briefing, which this request must not carry.
    Withheld,
    /// The run has a briefing, with which this request would not fit the model's context.
    NoRoom,
}

impl From<RecallStatus> for RecallReport {
    fn from(status: RecallStatus) -> Self {
        Self {
            status,
            runs: Vec::new(),
            curator: None,
            cost_usd: Some(0.0),
            cause: None,
        }
    }
}
