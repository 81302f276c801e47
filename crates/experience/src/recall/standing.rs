//! Which runs a request may recall.

use reflexd_chat::Privacy;
use rusqlite::Row;

use super::words::Word;
use crate::format::stored_privacy;

/// Recall never crosses a key, nor a salt, which sets apart the users of one key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub(crate) key: String,
    pub(crate) salt: String,
}

/// The facts about a run that can change after it has been indexed.
pub(crate) struct Standing {
    task: Option<Word>,
    pub(crate) privacy: Privacy,
    pub(super) reward: Option<f64>,
    /// It has a reply that must not be learned from, or the text of several owners.
    pub(crate) is_barred: bool,
    has_calls: bool,
    /// It has a playbook of its own, which has won.
    has_won: bool,
}

impl Standing {
    /// The columns for a query on `runs`. `:barred_tiers` is a JSON list.
    pub(super) const COLUMNS: &str = "task, runs.privacy, reward,
        has_other_salts OR EXISTS (SELECT 1 FROM steps WHERE steps.run = runs.id
            AND (may_learn IS 0 OR tier IN (SELECT value FROM json_each(:barred_tiers)))),
        EXISTS (SELECT 1 FROM steps WHERE steps.run = runs.id AND calls > 0),
        EXISTS (SELECT 1 FROM own_playbooks AS own WHERE own.run = runs.id AND has_won)";

    /// The row must start with [`Self::COLUMNS`].
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let task: Option<String> = row.get(0)?;
        Ok(Self {
            task: task.as_deref().map(Word::new),
            privacy: stored_privacy(row.get(1)?),
            reward: row.get(2)?,
            is_barred: row.get(3)?,
            has_calls: row.get(4)?,
            has_won: row.get(5)?,
        })
    }
}

pub(crate) struct Wanted {
    pub(crate) owner: Owner,
    pub(crate) text: String,
    pub(crate) own_run: i64,
    pub(crate) task: Option<Word>,
    pub(crate) max_privacy: Privacy,
    pub(crate) has_tools: bool,
    pub(crate) must_have_won: bool,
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
            && (standing.has_won || !self.must_have_won)
            && run != self.own_run
            && !standing.is_barred
            && standing.privacy <= self.max_privacy
    }
}
