//! The instructions that were written for one run, as the file has them.

use reflexd_chat::Privacy;
use rusqlite::{Connection, OptionalExtension, params};

use super::author::Expense;
use super::task::Task;
use crate::format::stored_privacy;
use crate::trial::is_good_alone;

/// A run's playbook wins if its reward is above the mean of this many of the task's latest runs.
const COMPARED_RUNS: i64 = 1024;

#[derive(Clone)]
pub(super) struct OwnPlaybook {
    /// The error says why there are none.
    pub(super) instructions: Result<String, String>,
    pub(super) salt: String,
    pub(super) privacy: Privacy,
}

impl OwnPlaybook {
    pub(super) fn load(connection: &Connection, run: i64) -> rusqlite::Result<Option<Self>> {
        let query =
            "SELECT * FROM own_playbooks WHERE run = ? AND coalesce(instructions, cause) NOTNULL";
        let found = connection.prepare_cached(query)?.query_row([run], |row| {
            let instructions: Option<String> = row.get("instructions")?;
            let cause: Option<String> = row.get("cause")?;
            Ok(Self {
                instructions: instructions.ok_or(cause.unwrap_or_default()),
                salt: row.get("salt")?,
                privacy: stored_privacy(row.get("privacy")?),
            })
        });
        found.optional()
    }

    /// Does nothing if the run has been deleted, or if another server has been first.
    pub(super) fn store(
        &self,
        connection: &Connection,
        run: i64,
        expense: Expense,
    ) -> rusqlite::Result<()> {
        let insert = "INSERT INTO own_playbooks
                (run, instructions, cause, salt, privacy, cost_usd, tokens)
            SELECT run, ?1, ?2, ?3, ?4, ?5, ?6 FROM assignments WHERE run = ?7
            ON CONFLICT DO UPDATE SET instructions = ?1, cause = ?2, salt = ?3, privacy = ?4,
                cost_usd = cost_usd + ?5, tokens = tokens + ?6
            WHERE coalesce(instructions, cause) ISNULL";
        let values = params![
            self.instructions.as_ref().ok(),
            self.instructions.as_ref().err(),
            self.salt,
            self.privacy as i64,
            expense.usd,
            expense.tokens as i64,
            run,
        ];
        connection.execute(insert, values)?;
        // The run's replies may repeat what its instructions say.
        let raise = "UPDATE runs SET privacy = max(privacy, ?) WHERE id = ?";
        connection.execute(raise, [self.privacy as i64, run])?;
        Ok(())
    }

    /// Makes room for other instructions, and keeps what these have cost.
    pub(super) fn discard(connection: &Connection, run: i64) -> rusqlite::Result<()> {
        let update = "UPDATE own_playbooks SET instructions = NULL, cause = NULL, has_won = false
            WHERE run = ?";
        connection.execute(update, [run])?;
        Ok(())
    }

    /// Puts a run's own playbook into the bank, or takes it out.
    pub(super) fn judge_by_reward(task: &Task, run: i64) -> rusqlite::Result<()> {
        let own = Self::load(task.connection, run)?.and_then(|own| own.instructions.ok());
        if own.is_none_or(|instructions| instructions.is_empty()) {
            return Ok(());
        }
        let query =
            "SELECT (SELECT reward FROM runs WHERE id = ?), avg(reward), min(reward) = max(reward)
            FROM entries WHERE task = ? AND number >= ?";
        let values = [run, task.id, task.entries - COMPARED_RUNS];
        let (reward, mean, are_alike): (f64, Option<f64>, Option<bool>) = task
            .connection
            .query_row(query, values, |row| row.try_into())?;
        let has_won = match (mean, are_alike) {
            (Some(mean), Some(false)) => reward > mean,
            _ => is_good_alone(reward),
        };
        let update = "UPDATE own_playbooks SET has_won = ? WHERE run = ?";
        task.connection.execute(update, params![has_won, run])?;
        Ok(())
    }
}
