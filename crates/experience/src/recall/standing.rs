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
    has_calls: bool,
}

impl Standing {
    /// The columns for a query on `runs`. `:barred_tiers` is a JSON list.
    pub(super) const COLUMNS: &str = "task, runs.privacy, reward,
        has_other_salts OR EXISTS (SELECT 1 FROM steps WHERE steps.run = runs.id
            AND (may_learn IS 0 OR tier IN (SELECT value FROM json_each(:barred_tiers)))),
        EXISTS (SELECT 1 FROM steps WHERE steps.run = runs.id AND calls > 0)";

    /// The row must start with [`Self::COLUMNS`].
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let task: Option<String> = row.get(0)?;
        Ok(Self {
            task: task.as_deref().map(Word::new),
            privacy: stored_privacy(row.get(1)?),
            reward: row.get(2)?,
            is_barred: row.get(3)?,
            has_calls: row.get(4)?,
        })
    }
}

pub(super) struct Wanted {
    pub(super) owner: Owner,
    pub(super) text: String,
    pub(super) own_run: i64,
    pub(super) task: Option<Word>,
    pub(super) max_privacy: Privacy,
    pub(super) has_tools: bool,
}

impl Wanted {
    /// A run without a task may be of any, so only two names that differ keep runs apart.
    pub(super) fn admits(&self, run: i64, standing: &Standing) -> bool {
        let is_of_task = match (self.task, standing.task) {
            (Some(own), Some(other)) => own == other,
            _ => true,
        };
        // A harness asks for a title in the very words of its task.
        let is_an_aside = self.has_tools && !standing.has_calls && standing.reward.is_none();
        is_of_task
            && !is_an_aside
            && run != self.own_run
            && !standing.is_barred
            && standing.privacy <= self.max_privacy
    }
}
