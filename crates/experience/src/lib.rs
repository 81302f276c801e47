//! Keeps what agents did, so that it can be scored and learned from.
//!
//! A *step* is one request and its reply, and a *run* is the steps of one attempt at a task.
//! `Runs::begin` has `placement` find a request's run before it is answered, and `OpenStep::finish`
//! stores its `record`, which `packing` keeps small. A `RunReader` lists runs and exports them.
//! `Recall` briefs a new run on those that are like it, and a task's `playbook`s compete for its
//! runs in a `trial`.
//!
//! This crate knows no kernels and serves no HTTP. It is internal to reflexd, and its interface
//! may change in any release.

mod arrival;
mod briefing;
mod chunks;
mod compression;
mod cue;
mod excerpt;
mod export;
mod format;
mod history;
mod old_ledger;
mod packing;
mod placement;
mod playbook;
mod reader;
mod recall;
mod record;
mod removal;
mod run_locks;
mod runs;
mod selection;
mod sharing;
mod step;
#[cfg(test)]
mod tests;
mod transcript;
mod trial;

pub use arrival::Arrival;
pub use briefing::Briefing;
pub use export::{ExportError, ExportFormat, ExportTotals, Tiers};
pub use playbook::{
    Action, Author, Change, Drafts, Expense, Guide, PlaybookReport, Playbooks, Proposal,
    RunPlaybook, Spot, TaskChange, TaskReport, TaskSummary,
};
pub use reader::{RunFilter, RunReader, RunSummary, StepSummary};
pub use recall::{Curation, Curator, Need, Plan, Recall, RecallOptions, TextEncoder};
pub use reflexd_database::StoreError;
pub use runs::{OpenStep, Runs};
pub use step::{Answerer, Exchange, Outcome};
pub use transcript::{RunText, Turn, message_body};
