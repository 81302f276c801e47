//! Which runs a request may recall.

use reflexd_chat::Privacy;
use rusqlite::Row;

use super::words::Word;
use crate::format::stored_privacy;

/// Recall never crosses a key, nor a salt, which sets apart the users of one key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    pub(super) key: String,
    pub(super) salt: String,
}

/// The facts about a run that can change after it has been indexed.
pub(super) struct Standing {
    task: Option<Word>,
    pub(super) privacy: Privacy,
    pub(super) reward: Option<f64>,
    /// It has a reply that must not be learned from, or the text of several owners.
    is_barred: bool,
}

impl Standing {
    /// The columns for a query on `runs`. `:barred_tiers` is a JSON list.
    pub(super) const COLUMNS: &str = "task, runs.privacy, reward,
        has_other_salts OR EXISTS (SELECT 1 FROM steps WHERE steps.run = runs.id
            AND (may_learn IS 0 OR tier IN (SELECT value FROM json_each(:barred_tiers))))";

    /// The row must start with [`Self::COLUMNS`].
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let task: Option<String> = row.get(0)?;
        Ok(Self {
            task: task.as_deref().map(Word::new),
            privacy: stored_privacy(row.get(1)?),
            reward: row.get(2)?,
            is_barred: row.get(3)?,
        })
    }
}

pub(super) struct Wanted {
    pub(super) owner: Owner,
    pub(super) text: String,
    pub(super) own_run: i64,
    pub(super) task: Option<Word>,
    pub(super) max_privacy: Privacy,
}

impl Wanted {
    /// A run without a task may be of any, so only two names that differ keep runs apart.
    pub(super) fn admits(&self, run: i64, standing: &Standing) -> bool {
        let is_of_task = match (self.task, standing.task) {
            (Some(own), Some(other)) => own == other,
            _ => true,
        };
        is_of_task
            && run != self.own_run
            && !standing.is_barred
            && standing.privacy <= self.max_privacy
    }
}
