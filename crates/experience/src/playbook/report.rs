//! What a user is told of a task and its playbooks. Clients depend on the names of these fields.

use reflexd_chat::{ApiError, Privacy};
use reflexd_database::StoreError;
use reflexd_wire::playbooks::{PLAIN, Playbook};
use rusqlite::Connection;
use serde::Serialize;

use super::assignment::Assignment;
use super::proposal::Change;
use super::stored::{Status, Stored};
use super::task::{Task, no_such_task};
use crate::format::time_text;
use crate::reader::RunReader;
use crate::trial::{Arm, Interval, Record, Shares, Trial};

/// An interval that no verdict rests on misses the truth with this chance.
const RISK: f64 = 0.05;

#[derive(Serialize)]
pub struct TaskSummary {
    pub task: String,
    pub promoted: Option<String>,
    pub pinned: bool,
    pub candidates: i64,
    pub proposals: i64,
}

#[derive(Serialize)]
pub struct TaskReport {
    task: String,
    promoted: Option<String>,
    promoted_version: Option<u32>,
    pinned: bool,
    plain: Figures,
    /// These are all its playbooks, whatever their status.
    candidates: Vec<PlaybookReport>,
}

#[derive(Serialize)]
pub struct PlaybookReport {
    name: String,
    version: u32,
    status: Status,
    reason: Option<String>,
    created: String,
    updated: String,
    #[serde(flatten)]
    figures: Figures,
    /// The playbook that `gain` is over.
    against: Option<String>,
    gain: Option<f64>,
    gain_interval: Option<[f64; 2]>,
    #[serde(flatten)]
    playbook: Playbook,
    /// It draws on runs that had to stay local.
    stays_local: bool,
    base: Option<String>,
    changes: Vec<Change>,
}

#[derive(Serialize)]
struct Figures {
    share: f64,
    runs: usize,
    scored: usize,
    reward: Option<f64>,
    interval: Option<[f64; 2]>,
    cost_usd: Option<f64>,
    tokens: Option<f64>,
}

/// The playbook of one run.
#[derive(Serialize)]
pub struct RunPlaybook {
    pub name: String,
    pub version: u32,
    /// Those that were written just in time for it.
    pub own_instructions: Option<String>,
    /// Why they could not be.
    pub cause: Option<String>,
}

impl RunPlaybook {
    pub(crate) fn load(connection: &Connection, run: i64) -> rusqlite::Result<Option<Self>> {
        let Some(Assignment { stored, own, .. }) = Assignment::load(connection, run)? else {
            return Ok(None);
        };
        let own = own.map(|own| own.instructions);
        Ok(Some(Self {
            name: stored.name,
            version: stored.version,
            own_instructions: own.clone().and_then(Result::ok),
            cause: own.and_then(Result::err),
        }))
    }
}

impl RunReader {
    pub fn tasks(&self, key: &str) -> Result<Vec<TaskSummary>, StoreError> {
        let query = "SELECT name, is_pinned,
                (SELECT name FROM playbooks WHERE task = tasks.id AND status = 'promoted'),
                (SELECT count(*) FROM playbooks WHERE task = tasks.id AND status = 'candidate'),
                (SELECT count(*) FROM playbooks WHERE task = tasks.id AND status = 'proposed')
            FROM tasks WHERE key = ? ORDER BY name";
        self.query_all(query, [key], |row| {
            Ok(TaskSummary {
                task: row.get(0)?,
                pinned: row.get(1)?,
                promoted: row.get(2)?,
                candidates: row.get(3)?,
                proposals: row.get(4)?,
            })
        })
    }

    /// A task that has runs and no playbooks gets an empty report. Any other is refused.
    pub fn task(&self, key: &str, name: &str) -> Result<Result<TaskReport, ApiError>, StoreError> {
        let read = || {
            let snapshot = self.connection.unchecked_transaction()?;
            if let Some(task) = Task::find(&snapshot, key, name)? {
                return task.report().map(Ok);
            }
            let mut runs = snapshot.prepare("SELECT 1 FROM runs WHERE key = ? AND task = ?")?;
            Ok(match runs.exists([key, name])? {
                true => Ok(TaskReport::without_playbooks(name)),
                false => Err(no_such_task()),
            })
        };
        read().map_err(|error| self.error(error))
    }
}

impl TaskReport {
    fn without_playbooks(name: &str) -> Self {
        Self {
            task: name.to_owned(),
            promoted: None,
            promoted_version: None,
            pinned: false,
            plain: Figures::of(Arm::PLAIN, &Record::new(&[]), &Shares::only(Arm::PLAIN)),
            candidates: Vec::new(),
        }
    }
}

/// All that is needed to describe a task's playbooks.
struct Standings<'a> {
    playbooks: Vec<Stored>,
    trial: Trial,
    shares: Shares,
    record: Record<'a>,
}

impl Task<'_> {
    pub(super) fn report(&self) -> rusqlite::Result<TaskReport> {
        self.with_standings(|standings| {
            let playbooks = &standings.playbooks;
            let promoted = playbooks
                .iter()
                .find(|each| each.status == Status::Promoted);
            TaskReport {
                task: self.name.clone(),
                promoted: promoted.map(|stored| stored.name.clone()),
                promoted_version: promoted.map(|stored| stored.version),
                pinned: self.is_pinned,
                plain: Figures::of(Arm::PLAIN, &standings.record, &standings.shares),
                candidates: playbooks
                    .iter()
                    .map(|each| standings.describe(each))
                    .collect(),
            }
        })
    }

    pub(super) fn report_on(&self, stored: &Stored) -> rusqlite::Result<PlaybookReport> {
        self.with_standings(|standings| standings.describe(stored))
    }

    fn with_standings<T>(&self, read: impl FnOnce(&Standings) -> T) -> rusqlite::Result<T> {
        let entries = self.entries_from(0)?;
        Ok(read(&Standings {
            playbooks: self.playbooks()?,
            trial: self.trial()?,
            shares: self.shares()?,
            record: Record::new(&entries),
        }))
    }
}

impl Standings<'_> {
    fn describe(&self, stored: &Stored) -> PlaybookReport {
        let mut candidates = self.trial.candidates.iter();
        let rival = match candidates.find(|candidate| candidate.arm == stored.arm) {
            Some(candidate) => Some((self.trial.incumbent, candidate.risk())),
            None if stored.status == Status::Promoted => self.trial.fallback.map(|arm| (arm, RISK)),
            None => None,
        };
        let gain = rival.and_then(|(rival, risk)| {
            let evidence = self.record.gain(stored.arm, rival);
            Some((evidence.difference()?, evidence.interval(risk)))
        });
        let unscaled = |difference| self.record.unscaled(difference);
        PlaybookReport {
            name: stored.name.clone(),
            version: stored.version,
            status: stored.status,
            reason: stored.reason.clone(),
            created: time_text(stored.created),
            updated: time_text(stored.updated),
            figures: Figures::of(stored.arm, &self.record, &self.shares),
            against: rival.and_then(|(arm, _)| self.name_of(arm)),
            gain: gain.map(|(difference, _)| unscaled(difference)),
            gain_interval: gain.map(|(_, interval)| ends(interval).map(unscaled)),
            playbook: stored.playbook.clone(),
            stays_local: stored.privacy != Privacy::Open,
            base: stored.base.and_then(|arm| self.name_of(arm)),
            changes: stored.changes.clone(),
        }
    }

    fn name_of(&self, arm: Arm) -> Option<String> {
        if arm == Arm::PLAIN {
            return Some(PLAIN.to_owned());
        }
        let found = self.playbooks.iter().find(|each| each.arm == arm);
        found.map(Stored::full_name)
    }
}

impl Figures {
    fn of(arm: Arm, record: &Record, shares: &Shares) -> Self {
        let scores = record.scores_of(arm);
        let mean = |total: f64| (!scores.is_empty()).then(|| total / scores.len() as f64);
        let dollars: Option<f64> = scores.iter().map(|score| score.cost_usd).sum();
        let reward = record.mean_reward(arm, RISK);
        Self {
            share: shares.of(arm),
            runs: record.runs_of(arm),
            scored: scores.len(),
            reward: reward.map(|(mean, _)| mean),
            interval: reward.and_then(|(_, interval)| interval).map(ends),
            cost_usd: dollars.and_then(mean),
            tokens: mean(scores.iter().map(|score| score.tokens).sum()),
        }
    }
}

fn ends(interval: Interval) -> [f64; 2] {
    [interval.low, interval.high]
}
