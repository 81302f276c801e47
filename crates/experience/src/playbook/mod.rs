//! Playbooks: patches for the requests of one task, which compete for its runs.
//!
//! A `task` holds its `stored` playbooks, which users `manage`. Each new run gets one by
//! `assignment`, and becomes one of the `entries` on which the crate's `trial` rules. A `guide`
//! patches the run's requests. Models write playbooks too: a `proposal` for the whole task, or one
//! for a single run `just_in_time`.

mod assignment;
mod author;
mod entries;
mod guide;
mod just_in_time;
mod manage;
mod own;
mod proposal;
mod report;
mod stored;
mod task;

use std::sync::Arc;

pub(crate) use self::assignment::{Assignment, Choice};
pub use self::author::{Author, Drafts, Expense};
pub use self::guide::{Guide, Spot};
pub use self::manage::TaskChange;
pub use self::proposal::{Action, Change, Proposal};
pub use self::report::{PlaybookReport, RunPlaybook, TaskReport, TaskSummary};
use crate::recall::{Recall, Search};
use crate::run_locks::RunLocks;
use crate::runs::Runs;
use crate::sharing::Sharing;

/// The part of playbooks that needs a model, or must know what may reach one.
pub struct Playbooks {
    runs: Runs,
    search: Arc<Search>,
    sharing: Sharing,
    under_way: RunLocks,
}

impl Playbooks {
    /// They share recall's index, and its rules on what stays local.
    pub fn new(runs: Runs, recall: &Recall) -> Self {
        Self {
            runs,
            search: Arc::clone(&recall.search),
            sharing: recall.sharing,
            under_way: RunLocks::default(),
        }
    }
}
