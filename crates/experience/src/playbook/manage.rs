//! The changes that a user makes to a task. Each is checked before anything is written.

use reflexd_chat::{ApiError, ErrorKind, Privacy};
use reflexd_wire::playbooks::{NewPlaybook, Playbook};
use rusqlite::{Connection, params};

use super::proposal::Change;
use super::report::{PlaybookReport, TaskReport};
use super::stored::{Status, Stored, set_status};
use super::task::{Failure, Task, nested, no_such_task};
use crate::format::{now, to_json};
use crate::runs::Runs;
use crate::trial::{Arm, MAX_TRIAL_RUNS, Shares};

/// Each further candidate makes the test of all slower.
const MAX_CANDIDATES: usize = 16;
const MAX_PLAYBOOKS: i64 = 512;
const MAX_TASKS: i64 = 1024;

/// Playbooks are named as `NAME` or `NAME@VERSION`.
pub enum TaskChange {
    /// Without a playbook, this keeps the one in force.
    Pin(Option<String>),
    Unpin,
    RollBack,
    Accept {
        playbook: String,
        reason: Option<String>,
    },
    Reject {
        playbook: String,
        reason: Option<String>,
    },
    Delete(String),
}

/// A playbook that is about to be stored.
pub(super) struct Addition<'a> {
    pub(super) name: &'a str,
    pub(super) playbook: &'a Playbook,
    pub(super) privacy: Privacy,
    pub(super) base: Option<Arm>,
    pub(super) changes: &'a [Change],
}

impl Runs {
    /// Enters a playbook into its task's test. To send one again that is there changes nothing.
    pub async fn add_playbook(
        &self,
        key: String,
        task: String,
        new: NewPlaybook,
    ) -> Result<PlaybookReport, ApiError> {
        let add = move |file: &Connection| nested(add(file, &key, &task, &new));
        self.write(add).await?
    }

    pub async fn change_task(
        &self,
        key: String,
        task: String,
        change: TaskChange,
    ) -> Result<TaskReport, ApiError> {
        let erases_text = matches!(change, TaskChange::Delete(_));
        let apply = move |file: &Connection| {
            let mut task = Task::find(file, &key, &task)?.ok_or_else(no_such_task)?;
            task.apply(change)?;
            task.review()?;
            Ok(task.report()?)
        };
        let report = self.write(move |file| nested(apply(file))).await??;
        if erases_text {
            self.erase_log().await;
        }
        Ok(report)
    }

    /// Forgets a task's playbooks and its test, and keeps its runs.
    pub async fn delete_task(&self, key: String, task: String) -> Result<(), ApiError> {
        let delete = move |file: &Connection| {
            file.execute("DELETE FROM tasks WHERE key = ? AND name = ?", [key, task])
        };
        if self.write(delete).await? == 0 {
            return Err(no_such_task());
        }
        self.erase_log().await;
        Ok(())
    }
}

fn add(
    connection: &Connection,
    key: &str,
    task: &str,
    new: &NewPlaybook,
) -> Result<PlaybookReport, Failure> {
    let task = Task::find_or_create(connection, key, task)?;
    let latest = match task.playbook(&new.name) {
        Ok(latest) => Some(latest),
        Err(Failure::Refused(_)) => None,
        Err(failure) => return Err(failure),
    };
    if let Some(latest) = latest
        && latest.is_live()
        && latest.playbook == new.playbook
        && latest.privacy == Privacy::Open
    {
        return Ok(task.report_on(&latest)?);
    }

    task.check_room_in_test(&new.name)?;
    let stored = task.store(&Addition {
        name: &new.name,
        playbook: &new.playbook,
        privacy: Privacy::Open,
        base: None,
        changes: &[],
    })?;
    task.admit(&stored, "It was added.")?;
    task.review()?;
    Ok(task.report_on(&task.playbook(&stored.full_name())?)?)
}

fn conflict(message: impl Into<String>) -> Failure {
    let error = ApiError {
        is_permanent: true,
        ..ApiError::new(ErrorKind::Conflict, message)
    };
    error.into()
}

impl<'a> Task<'a> {
    pub(super) fn find_or_create(
        connection: &'a Connection,
        key: &str,
        name: &str,
    ) -> Result<Self, Failure> {
        if let Some(task) = Self::find(connection, key, name)? {
            return Ok(task);
        }
        let count = "SELECT count(*) FROM tasks WHERE key = ?";
        if connection.query_row(count, [key], |row| row.get::<_, i64>(0))? >= MAX_TASKS {
            let message = format!("A key may have {MAX_TASKS} tasks with playbooks. Delete one.");
            return Err(conflict(message));
        }
        connection.execute("INSERT INTO tasks (key, name) VALUES (?, ?)", [key, name])?;
        let task = Self::load(connection, connection.last_insert_rowid())?;
        task.set_shares(&Shares::only(Arm::PLAIN))?;
        Ok(task)
    }

    /// The playbook is stored as a proposal, under the next version of its name.
    pub(super) fn store(&self, addition: &Addition<'_>) -> Result<Stored, Failure> {
        let count = "SELECT count(*) FROM playbooks WHERE task = ?";
        let stored: i64 = self
            .connection
            .query_row(count, [self.id], |row| row.get(0))?;
        if stored >= MAX_PLAYBOOKS {
            let message = format!("A task may have {MAX_PLAYBOOKS} playbooks. Delete an old one.");
            return Err(conflict(message));
        }
        let insert = "INSERT INTO playbooks
                (task, name, version, status, created, updated, privacy, base, changes, content)
            SELECT ?1, ?2, coalesce(max(version), 0) + 1, 'proposed', ?3, ?3, ?4, ?5, ?6, ?7
            FROM playbooks WHERE task = ?1 AND name = ?2
            RETURNING *";
        let values = params![
            self.id,
            addition.name,
            now(),
            addition.privacy as i64,
            addition.base,
            to_json(&addition.changes)?,
            to_json(addition.playbook)?,
        ];
        Ok(self.connection.query_row(insert, values, Stored::read)?)
    }

    fn check_room_in_test(&self, name: &str) -> Result<(), Failure> {
        let playbooks = self.playbooks()?.into_iter();
        let others = playbooks.filter(|each| each.status == Status::Candidate && each.name != name);
        if others.count() >= MAX_CANDIDATES {
            let message = format!("A task may have {MAX_CANDIDATES} candidates. Reject one first.");
            return Err(conflict(message));
        }
        Ok(())
    }

    /// The playbook takes the place of its older versions in the test, and of the proposals that it
    /// builds on. One that is in force stays until it is beaten.
    fn admit(&self, stored: &Stored, reason: &str) -> rusqlite::Result<()> {
        let superseded = format!("{} has taken its place.", stored.full_name());
        let mut base = stored.base;
        for other in self.playbooks()?.iter().rev() {
            let is_older = other.status == Status::Candidate && other.name == stored.name;
            let is_base = other.status == Status::Proposed && Some(other.arm) == base;
            if is_base {
                base = other.base;
            }
            if is_older || is_base {
                set_status(self.connection, other.arm, Status::Superseded, &superseded)?;
            }
        }
        self.enter(stored.arm, reason)
    }

    fn apply(&mut self, change: TaskChange) -> Result<(), Failure> {
        match change {
            TaskChange::Pin(playbook) => self.pin(playbook.as_deref()),
            TaskChange::Unpin => Ok(self.unpin()?),
            TaskChange::RollBack => {
                if !self.roll_back("It was rolled back by hand.")? {
                    return Err(conflict(
                        "No playbook is in force, so none can be rolled back.",
                    ));
                }
                Ok(self.set_pinned(true)?)
            }
            TaskChange::Accept { playbook, reason } => {
                self.accept(&playbook, reason.as_deref().unwrap_or("It was accepted."))
            }
            TaskChange::Reject { playbook, reason } => {
                self.reject(&playbook, reason.as_deref().unwrap_or("It was rejected."))
            }
            TaskChange::Delete(playbook) => self.delete(&playbook),
        }
    }

    fn pin(&mut self, playbook: Option<&str>) -> Result<(), Failure> {
        let incumbent = self.trial()?.incumbent;
        match playbook.map(|name| self.arm(name)).transpose()? {
            None => {}
            Some(arm) if arm == incumbent => {}
            Some(Arm::PLAIN) => {
                let reason = "The plain harness was pinned.";
                set_status(self.connection, incumbent, Status::RolledBack, reason)?;
            }
            Some(arm) => self.promote(arm, false, "It was pinned.")?,
        }
        Ok(self.set_pinned(true)?)
    }

    fn unpin(&mut self) -> rusqlite::Result<()> {
        // The runs under a pin were not a candidate's to win, so they must not end its trial.
        for candidate in self.trial()?.candidates {
            if self.is_pinned && self.entries - candidate.first_entry > MAX_TRIAL_RUNS / 2 {
                self.enter(candidate.arm, "Its trial began anew after a long pin.")?;
            }
        }
        self.set_pinned(false)
    }

    fn set_pinned(&mut self, is_pinned: bool) -> rusqlite::Result<()> {
        self.is_pinned = is_pinned;
        let update = "UPDATE tasks SET is_pinned = ? WHERE id = ?";
        self.connection
            .execute(update, params![is_pinned, self.id])?;
        Ok(())
    }

    fn accept(&self, playbook: &str, reason: &str) -> Result<(), Failure> {
        let stored = self.playbook(playbook)?;
        if stored.is_live() {
            return Ok(());
        }
        if stored.status != Status::Proposed {
            let status = stored.status.name();
            let message = format!("That playbook's status is `{status}`. To test it, add it anew.");
            return Err(conflict(message));
        }
        self.check_room_in_test(&stored.name)?;
        Ok(self.admit(&stored, reason)?)
    }

    fn reject(&self, playbook: &str, reason: &str) -> Result<(), Failure> {
        let stored = self.playbook(playbook)?;
        match stored.status {
            Status::Promoted => Err(conflict("That playbook is in force. Roll it back instead.")),
            Status::Lost | Status::RolledBack => Ok(()),
            _ => Ok(set_status(
                self.connection,
                stored.arm,
                Status::Lost,
                reason,
            )?),
        }
    }

    fn delete(&self, playbook: &str) -> Result<(), Failure> {
        let stored = self.playbook(playbook)?;
        if stored.status == Status::Promoted {
            return Err(conflict("That playbook is in force. Roll it back first."));
        }
        self.connection
            .execute("DELETE FROM playbooks WHERE id = ?", [stored.arm])?;
        Ok(())
    }
}
