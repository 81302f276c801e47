//! Gives a run its playbook, once, and hands its reward to the task's test.

use reflexd_chat::{ApiError, PlaybookLabel, Privacy, Skipped};
use reflexd_wire::Policy;
use reflexd_wire::playbooks::PLAIN;
use rusqlite::{Connection, OptionalExtension, params};

use super::own::OwnPlaybook;
use super::stored::Stored;
use super::task::{Failure, Task, nested, no_such_playbook};
use crate::arrival::Head;
use crate::trial::Arm;

/// The playbook that a run follows.
pub(crate) struct Assignment {
    pub(super) stored: Stored,
    pub(super) anchor: i64,
    pub(super) has_tools: bool,
    pub(super) own: Option<OwnPlaybook>,
}

/// The playbook that a client has asked for, if any.
#[derive(Clone, Copy)]
pub(crate) struct Choice(Option<Arm>);

impl Choice {
    /// The inner error refuses the request.
    pub(crate) fn of(
        connection: &Connection,
        head: &Head,
    ) -> rusqlite::Result<Result<Self, ApiError>> {
        nested(Self::find(connection, head).map(Self))
    }

    fn find(connection: &Connection, head: &Head) -> Result<Option<Arm>, Failure> {
        let Some(name) = &head.names.playbook else {
            return Ok(None);
        };
        let Some(task) = &head.names.task else {
            let message = "A playbook belongs to a task, so name the task too.";
            return Err(ApiError::invalid("reflexd", message).into());
        };
        match Task::find(connection, &head.key, task)? {
            Some(task) => task.arm(name).map(Some),
            None if name == PLAIN => Ok(Some(Arm::PLAIN)),
            None => Err(no_such_playbook(name).into()),
        }
    }

    /// Whether the run has already begun with another playbook. A name without a version fits any.
    pub(crate) fn contradicts(
        self,
        connection: &Connection,
        head: &Head,
        run: i64,
        is_first_turn: bool,
    ) -> rusqlite::Result<bool> {
        let Some(chosen) = self.0 else {
            return Ok(false);
        };
        let Some(followed) = assigned_arm(connection, run)? else {
            return Ok(!is_first_turn && chosen != Arm::PLAIN);
        };
        let name = Stored::load(connection, followed)?.map(|stored| stored.name);
        Ok(followed != chosen && name != head.names.playbook)
    }

    /// Only a run's first chat turn gets it a playbook, so none changes under a run.
    pub(crate) fn assign(
        self,
        connection: &Connection,
        head: &Head,
        run: i64,
        task: &str,
    ) -> rusqlite::Result<()> {
        let Some(mut task) = Task::find(connection, &head.key, task)? else {
            return Ok(());
        };
        if head.history.is_none() || assigned_arm(connection, run)?.is_some() {
            return Ok(());
        }
        let (arm, entry) = match self.0 {
            Some(arm) => (arm, None),
            None => task.draw().map(|(arm, entry)| (arm, Some(entry)))?,
        };
        let anchor = head.cue.as_ref().map_or(0, |cue| cue.anchor);
        let insert = "INSERT INTO assignments VALUES (?, ?, ?, ?, ?, false)";
        connection.execute(insert, params![run, task.id, arm, entry, anchor])?;
        Ok(())
    }
}

fn assigned_arm(connection: &Connection, run: i64) -> rusqlite::Result<Option<Arm>> {
    let mut select = connection.prepare_cached("SELECT playbook FROM assignments WHERE run = ?")?;
    select.query_row([run], |row| row.get(0)).optional()
}

impl Assignment {
    /// Returns `None` for the plain harness.
    pub(crate) fn load(connection: &Connection, run: i64) -> rusqlite::Result<Option<Self>> {
        let query = "SELECT playbook, anchor, has_tools FROM assignments WHERE run = ?";
        let mut select = connection.prepare_cached(query)?;
        let found = select.query_row([run], |row| row.try_into()).optional()?;
        let Some((arm, anchor, has_tools)) = found else {
            return Ok(None);
        };
        let Some(stored) = Stored::load(connection, arm)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            stored,
            anchor,
            has_tools,
            own: OwnPlaybook::load(connection, run)?,
        }))
    }

    /// Notes what a new request shows of its run.
    pub(crate) fn follow(
        &mut self,
        connection: &Connection,
        head: &Head,
        run: i64,
    ) -> rusqlite::Result<()> {
        if let Some(cue) = head
            .cue
            .as_ref()
            .filter(|cue| cue.has_tools && !self.has_tools)
        {
            self.has_tools = true;
            // What came before was a side request, such as one for a title, and this is the work.
            if cue.is_opening && cue.anchor != self.anchor {
                self.anchor = cue.anchor;
                self.own = None;
                OwnPlaybook::discard(connection, run)?;
            }
            let update = "UPDATE assignments SET has_tools = true, anchor = ? WHERE run = ?";
            connection.execute(update, [self.anchor, run])?;
        }

        let privacy = if self.stored.playbook.policy == Some(Policy::Local) {
            Privacy::LocalPolicy
        } else if head.privacy != Privacy::Open {
            // A request that stays local gets the instructions, and its reply may repeat them.
            self.stored.privacy
        } else {
            Privacy::Open
        };
        if privacy > head.privacy {
            let raise = "UPDATE runs SET privacy = max(privacy, ?) WHERE id = ?";
            connection.execute(raise, [privacy as i64, run])?;
        }
        Ok(())
    }

    /// A chat turn's label is completed once its prompt has been patched.
    pub(crate) fn label(&self) -> PlaybookLabel {
        PlaybookLabel {
            name: self.stored.name.clone(),
            version: self.stored.version,
            skipped: Some(Skipped::SideRequest),
        }
    }

    /// The run has just been scored. One whose client has chosen its playbook proves nothing.
    pub(crate) fn take_reward(connection: &Connection, run: i64) -> rusqlite::Result<()> {
        let query = "SELECT task, entry FROM assignments WHERE run = ? AND entry NOTNULL";
        let mut select = connection.prepare_cached(query)?;
        let Some((task, entry)) = select.query_row([run], |row| row.try_into()).optional()? else {
            return Ok(());
        };
        let task = Task::load(connection, task)?;
        task.score(entry, run)?;
        OwnPlaybook::judge_by_reward(&task, run)
    }
}
