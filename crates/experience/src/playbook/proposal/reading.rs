//! Gathers what a model reads for a proposal: some runs, the playbook, and what has lost before.

use std::collections::{BTreeMap, BTreeSet};

use reflexd_chat::{ApiError, ErrorKind, Privacy};
use reflexd_wire::playbooks::{PLAIN, Playbook};
use rusqlite::{Connection, named_params};

use super::edits::Action;
use crate::format::to_json;
use crate::playbook::stored::{Status, Stored};
use crate::playbook::task::{Failure, Task, no_such_playbook};
use crate::recall::{Owner, PastRun, Standing};
use crate::trial::{Arm, is_good_alone};

const LATEST_RUNS: u32 = 200;
const FAILURES_READ: usize = 12;
const SUCCESSES_READ: usize = 3;

/// A tool is unused if this many runs have been offered it, and none has called it.
const MIN_OFFERS: usize = 20;

pub(super) struct Request {
    pub(super) key: String,
    pub(super) task: String,
    pub(super) base: Option<String>,
    pub(super) runs: Vec<String>,
    pub(super) barred_tiers: String,
    pub(super) max_privacy: Privacy,
}

#[derive(Default)]
pub(super) struct Material {
    pub(super) base_arm: Arm,
    pub(super) base: Playbook,
    pub(super) failed: Vec<PastRun>,
    pub(super) successful: Vec<PastRun>,
    /// The instructions that playbooks have lost with, the latest first.
    pub(super) lost_lines: Vec<String>,
    /// Each with the number of runs that have been offered it.
    pub(super) unused_tools: Vec<(String, usize)>,
    /// The highest of all this.
    pub(super) privacy: Privacy,
}

impl Material {
    pub(super) fn read(connection: &Connection, request: &Request) -> Result<Self, Failure> {
        let mut material = Self::default();
        let task = Task::find(connection, &request.key, &request.task)?;
        match (&task, &request.base) {
            (Some(task), _) => material.read_base(task, request)?,
            (None, Some(name)) if name != PLAIN => return Err(no_such_playbook(name).into()),
            (None, _) => {}
        }

        let scored = scored_runs(connection, request, material.base_arm)?;
        // A playbook serves every salt, so it must learn from none.
        let admits = |owner: &Owner, standing: &Standing| {
            owner.salt.is_empty() && !standing.is_barred && standing.privacy <= request.max_privacy
        };
        let mut runs = Vec::new();
        for &run in &scored {
            runs.extend(PastRun::load(
                connection,
                run,
                &request.barred_tiers,
                admits,
            )?);
        }
        if runs.is_empty() {
            return Err(nothing_to_read(scored.len()).into());
        }
        material.unused_tools = unused_tools(&runs);
        material.choose_among(runs);
        if let Some(task) = &task {
            material.read_losses(task)?;
        }
        Ok(material)
    }

    fn read_base(&mut self, task: &Task, request: &Request) -> Result<(), Failure> {
        self.base_arm = match &request.base {
            Some(name) => task.arm(name)?,
            None => task.trial()?.incumbent,
        };
        if let Some(base) = Stored::load(task.connection, self.base_arm)? {
            if base.privacy > request.max_privacy {
                let message = "That playbook draws on runs that had to stay local, so only a local \
                               model may change it.";
                return Err(ApiError::new(ErrorKind::Forbidden, message).into());
            }
            self.privacy = base.privacy;
            self.base = base.playbook;
        }
        Ok(())
    }

    /// A private playbook's lines would make an open proposal private, so they are left out.
    fn read_losses(&mut self, task: &Task) -> rusqlite::Result<()> {
        for stored in task.playbooks()?.iter().rev() {
            let has_lost = matches!(stored.status, Status::Lost | Status::RolledBack);
            if !has_lost || stored.privacy > self.privacy {
                continue;
            }
            if stored.changes.is_empty() {
                self.lost_lines
                    .extend(stored.playbook.instructions.lines().map(str::to_owned));
            }
            let added = stored
                .changes
                .iter()
                .filter(|change| change.action == Action::Add);
            self.lost_lines
                .extend(added.map(|change| change.text.clone()));
        }
        Ok(())
    }

    /// A run has failed if it is below the mean.
    fn choose_among(&mut self, mut runs: Vec<PastRun>) {
        let reward = |run: &PastRun| run.reward.unwrap_or_default();
        let mean: f64 = runs.iter().map(|run| reward(run) / runs.len() as f64).sum();
        let are_alike = runs.iter().all(|run| run.reward == runs[0].reward);
        let has_failed = |run: &PastRun| match are_alike {
            true => !is_good_alone(reward(run)),
            false => reward(run) < mean,
        };

        // Another proposal should read other runs, and those with a note say the most.
        fastrand::shuffle(&mut runs);
        runs.sort_by_key(|run| run.note.is_none());
        (self.failed, self.successful) = runs.into_iter().partition(has_failed);
        self.failed.truncate(FAILURES_READ);
        self.successful.truncate(SUCCESSES_READ);

        let read = self.failed.iter().chain(&self.successful);
        self.privacy = read.map(|run| run.privacy).fold(self.privacy, Privacy::max);
    }
}

/// The named runs, or else the latest that have followed the base.
fn scored_runs(
    connection: &Connection,
    request: &Request,
    base: Arm,
) -> rusqlite::Result<Vec<i64>> {
    let mut select = connection.prepare(
        "SELECT id FROM runs LEFT JOIN assignments ON run = id
        WHERE key = :key AND runs.task = :task AND reward NOTNULL
            AND iif(:names = '[]', coalesce(playbook, 0) = :base,
                name IN (SELECT value FROM json_each(:names)))
        ORDER BY id DESC LIMIT :limit",
    )?;
    let values = named_params! {
        ":key": request.key,
        ":task": request.task,
        ":names": to_json(&request.runs)?,
        ":base": base,
        ":limit": LATEST_RUNS,
    };
    select.query_map(values, |row| row.get(0))?.collect()
}

fn unused_tools(runs: &[PastRun]) -> Vec<(String, usize)> {
    let messages = runs.iter().flat_map(|run| &run.course);
    let calls = messages.flat_map(|message| &message.calls);
    let called: BTreeSet<&String> = calls.map(|call| &call.name).collect();
    // An agent that calls no tool at all has another problem.
    if called.is_empty() {
        return Vec::new();
    }

    let mut offers = BTreeMap::new();
    for tool in runs.iter().flat_map(|run| &run.tools) {
        if !called.contains(tool) {
            *offers.entry(tool.clone()).or_default() += 1;
        }
    }
    offers.retain(|_, count| *count >= MIN_OFFERS);
    offers.into_iter().collect()
}

fn nothing_to_read(scored: usize) -> ApiError {
    let message = match scored {
        0 => {
            "This API key has no scored run of that task under that playbook. \
              POST /v1/feedback scores one."
        }
        _ => {
            "None of the task's scored runs may be read. No model reads one with a `cache_salt`, \
             or with a reply of an upstream that has `learn = false`. Runs of a local model are \
             read only by the model `local`, unless the server has --recall-shares-local."
        }
    };
    ApiError {
        code: Some("no_runs_to_read"),
        is_permanent: true,
        ..ApiError::new(ErrorKind::Conflict, message)
    }
}
