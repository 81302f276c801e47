//! A task's row, and the ways in which the playbook in force changes.

use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::playbooks::PLAIN;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::stored::{Status, Stored, set_status};
use crate::trial::{Arm, Candidate, Trial};

pub(super) struct Task<'a> {
    pub(super) connection: &'a Connection,
    pub(super) id: i64,
    pub(super) name: String,
    pub(super) is_pinned: bool,
    /// The number that its next entry gets.
    pub(super) entries: i64,
}

/// Why a change to a task was not made.
pub(crate) enum Failure {
    Store(rusqlite::Error),
    Refused(ApiError),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(error)
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

/// Sets a refusal apart from a failure of the file, which is logged.
pub(super) fn nested<T>(result: Result<T, Failure>) -> rusqlite::Result<Result<T, ApiError>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Failure::Refused(refusal)) => Ok(Err(refusal)),
        Err(Failure::Store(error)) => Err(error),
    }
}

pub(super) fn no_such_task() -> ApiError {
    let message =
        "This API key has no such task with playbooks. /v1/tasks lists those that it has.";
    ApiError {
        code: Some("task_not_found"),
        ..ApiError::new(ErrorKind::NotFound, message)
    }
}

pub(super) fn no_such_playbook(name: &str) -> ApiError {
    let message = format!("The task has no playbook {name:?}. /v1/tasks/TASK lists those it has.");
    ApiError {
        code: Some("playbook_not_found"),
        ..ApiError::new(ErrorKind::NotFound, message)
    }
}

impl<'a> Task<'a> {
    pub(super) fn find(
        connection: &'a Connection,
        key: &str,
        name: &str,
    ) -> rusqlite::Result<Option<Self>> {
        let query = "SELECT * FROM tasks WHERE key = ? AND name = ?";
        let mut select = connection.prepare_cached(query)?;
        let found = select.query_row([key, name], |row| Self::read(connection, row));
        found.optional()
    }

    pub(super) fn load(connection: &'a Connection, id: i64) -> rusqlite::Result<Self> {
        let mut select = connection.prepare_cached("SELECT * FROM tasks WHERE id = ?")?;
        select.query_row([id], |row| Self::read(connection, row))
    }

    fn read(connection: &'a Connection, row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            connection,
            id: row.get("id")?,
            name: row.get("name")?,
            is_pinned: row.get("is_pinned")?,
            entries: row.get("entries")?,
        })
    }

    /// The oldest comes first.
    pub(super) fn playbooks(&self) -> rusqlite::Result<Vec<Stored>> {
        let query = "SELECT * FROM playbooks WHERE task = ? ORDER BY id";
        let mut select = self.connection.prepare_cached(query)?;
        select.query_map([self.id], Stored::read)?.collect()
    }

    /// `NAME` is the latest version, and `NAME@2` the second.
    pub(super) fn playbook(&self, full_name: &str) -> Result<Stored, Failure> {
        let (name, version) = match full_name.split_once('@') {
            Some((name, version)) => (name, Some(version)),
            None => (full_name, None),
        };
        let mut select = self.connection.prepare_cached(
            "SELECT * FROM playbooks WHERE task = ?1 AND name = ?2 AND (?3 ISNULL OR version = ?3)
            ORDER BY version DESC LIMIT 1",
        )?;
        let found = select.query_row(params![self.id, name, version], Stored::read);
        Ok(found
            .optional()?
            .ok_or_else(|| no_such_playbook(full_name))?)
    }

    /// Does the same, and also knows the plain harness.
    pub(super) fn arm(&self, full_name: &str) -> Result<Arm, Failure> {
        match full_name {
            PLAIN => Ok(Arm::PLAIN),
            _ => Ok(self.playbook(full_name)?.arm),
        }
    }

    pub(super) fn trial(&self) -> rusqlite::Result<Trial> {
        let mut trial = Trial::default();
        // A fallback that has since been rolled back or deleted leaves the plain harness.
        let mut promoted = self.connection.prepare_cached(
            "SELECT id, was_promoted_for_cost, coalesce((SELECT id FROM playbooks AS other
                WHERE other.id = playbooks.fallback AND other.status = 'replaced'), 0)
            FROM playbooks WHERE task = ? AND status = 'promoted'",
        )?;
        let promoted = promoted.query_row([self.id], |row| row.try_into());
        if let Some((arm, was_promoted_for_cost, fallback)) = promoted.optional()? {
            trial.incumbent = arm;
            trial.was_promoted_for_cost = was_promoted_for_cost;
            trial.fallback = Some(fallback);
        }

        let mut candidates = self.connection.prepare_cached(
            "SELECT id, candidate_number, first_entry FROM playbooks
            WHERE task = ? AND status = 'candidate' ORDER BY id",
        )?;
        let candidates = candidates.query_map([self.id], |row| {
            Ok(Candidate {
                arm: row.get(0)?,
                number: row.get(1)?,
                first_entry: row.get(2)?,
            })
        })?;
        trial.candidates = candidates.collect::<Result<_, _>>()?;
        Ok(trial)
    }

    /// Only the runs from now on count for it, so none that suggested it can promote it.
    pub(super) fn enter(&self, arm: Arm, reason: &str) -> rusqlite::Result<()> {
        let count =
            "UPDATE tasks SET candidates = candidates + 1 WHERE id = ? RETURNING candidates";
        let number: i64 = self
            .connection
            .query_row(count, [self.id], |row| row.get(0))?;
        let update = "UPDATE playbooks SET candidate_number = ?, first_entry = ? WHERE id = ?";
        self.connection
            .execute(update, params![number, self.entries, arm])?;
        set_status(self.connection, arm, Status::Candidate, reason)
    }

    pub(super) fn promote(
        &self,
        arm: Arm,
        is_for_cost: bool,
        reason: &str,
    ) -> rusqlite::Result<()> {
        let incumbent = self.trial()?.incumbent;
        set_status(
            self.connection,
            incumbent,
            Status::Replaced,
            "Another has taken its place.",
        )?;
        let update = "UPDATE playbooks SET fallback = ?, was_promoted_for_cost = ? WHERE id = ?";
        self.connection
            .execute(update, params![incumbent, is_for_cost, arm])?;
        set_status(self.connection, arm, Status::Promoted, reason)
    }

    /// Brings back the fallback. It returns false if the plain harness is in force.
    pub(super) fn roll_back(&self, reason: &str) -> rusqlite::Result<bool> {
        let trial = self.trial()?;
        let Some(fallback) = trial.fallback else {
            return Ok(false);
        };
        set_status(self.connection, trial.incumbent, Status::RolledBack, reason)?;
        set_status(
            self.connection,
            fallback,
            Status::Promoted,
            "Its successor was rolled back.",
        )?;
        Ok(true)
    }
}
