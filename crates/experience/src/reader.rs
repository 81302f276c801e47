//! Reads the store of runs, even while a server writes to it.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use jiff::civil::Date;
use reflexd_database::StoreError;
use rusqlite::{Connection, Params, Row, named_params};
use serde::Serialize;

use crate::format::{FORMAT, time_text};
use crate::old_ledger::OldLedger;
use crate::packing::{self, Unpacked};
use crate::record::Record;

pub struct RunReader {
    pub(crate) connection: Connection,
    folder: PathBuf,
    /// Records are mostly read in their order, and each then builds on this one.
    last_record: Cell<Option<Unpacked>>,
}

/// A run must meet each condition that is given.
#[derive(Default)]
pub struct RunFilter {
    pub key: Option<String>,
    pub run: Option<String>,
    pub task: Option<String>,
    pub min_reward: Option<f64>,
    pub max_reward: Option<f64>,
    /// The UTC day on or after which it has had a step or a reward.
    pub since: Option<Date>,
    /// Its `number` is lower than this.
    pub before: Option<i64>,
}

#[derive(Serialize)]
pub struct RunSummary {
    pub run: String,
    /// Later runs have higher numbers.
    pub number: i64,
    pub key: String,
    pub task: Option<String>,
    /// The start of its first user message.
    pub opening: Option<String>,
    pub started: String,
    pub updated: String,
    pub reward: Option<f64>,
    pub note: Option<String>,
    pub steps: i64,
    /// The reward is for this many of its first steps.
    pub scored_steps: Option<i64>,
    pub calls: i64,
    pub input_tokens: i64,
    pub cached_tokens: i64,
    pub output_tokens: i64,
    /// That of its steps, its briefing and its own playbook. It is `None` if a tier without prices
    /// has worked on any.
    pub cost_usd: Option<f64>,
    /// The `cache_salt` of its first request.
    #[serde(skip)]
    pub salt: String,
}

#[derive(Serialize)]
pub struct StepSummary {
    pub request: String,
    pub time: String,
    pub path: String,
    pub outcome: String,
    /// Whether its client has sent the request again.
    pub superseded: bool,
    pub tier: Option<String>,
    pub reason: Option<String>,
    pub calls: i64,
    pub input_tokens: i64,
    pub cached_tokens: i64,
    pub output_tokens: i64,
    pub cost_usd: Option<f64>,
    /// What its tier charged for a fresh and for a cached token of the prompt.
    #[serde(skip)]
    pub token_prices: Option<(f64, f64)>,
    #[serde(skip)]
    pub(crate) links: Links,
}

/// The columns of a step that only this crate needs.
pub(crate) struct Links {
    pub(crate) id: i64,
    pub(crate) prompt: Option<i64>,
    /// The step and the choice that it carries on.
    pub(crate) parent: Option<(i64, u32)>,
    pub(crate) may_learn: Option<bool>,
}

impl StepSummary {
    pub fn id(&self) -> i64 {
        self.links.id
    }

    /// The id of the step whose reply it carries on.
    pub fn parent(&self) -> Option<i64> {
        self.links.parent.map(|(step, _)| step)
    }
}

impl RunReader {
    /// Returns `None` if no run has ever been stored in the folder. Trajectories that are still in
    /// an older ledger join the runs in a temporary copy, so reading changes neither file.
    pub fn open(folder: &Path) -> Result<Option<Self>, StoreError> {
        if let Some(ledger) = OldLedger::open(folder)? {
            let copy = FORMAT.open_copy(folder);
            let mut copy = copy.map_err(|kind| FORMAT.error(folder, kind))?;
            ledger.copy_all(&mut copy, folder)?;
            return Ok(Some(Self::new(copy, folder)));
        }
        match folder.join(FORMAT.file).try_exists() {
            Ok(true) => Self::open_as_it_is(folder).map(Some),
            Ok(false) => Ok(None),
            Err(error) => Err(FORMAT.error(folder, error)),
        }
    }

    pub(crate) fn open_as_it_is(folder: &Path) -> Result<Self, StoreError> {
        match FORMAT.open_to_read(folder) {
            Ok(connection) => Ok(Self::new(connection, folder)),
            Err(kind) => Err(FORMAT.error(folder, kind)),
        }
    }

    fn new(connection: Connection, folder: &Path) -> Self {
        Self {
            connection,
            folder: folder.to_owned(),
            last_record: Cell::default(),
        }
    }

    /// The newest come first.
    pub fn list(&self, filter: &RunFilter, limit: u32) -> Result<Vec<RunSummary>, StoreError> {
        // One condition for both cases would not use an index.
        let indexed = |column: &str, value: &Option<String>| match value {
            Some(_) => format!("{column} = :{column}"),
            None => format!(":{column} ISNULL"),
        };
        let has_key = indexed("key", &filter.key);
        let has_name = indexed("name", &filter.run);
        let query = format!(
            "SELECT page.*, count(*) AS steps, sum(calls) AS calls,
                sum(input_tokens) AS input_tokens, sum(cached_tokens) AS cached_tokens,
                sum(output_tokens) AS output_tokens,
                iif(count(cost_usd) = count(*), sum(cost_usd), NULL)
                    + (SELECT iif(count(*) = 0, 0, briefings.cost_usd) FROM briefings
                        WHERE briefings.run = page.id)
                    + (SELECT iif(count(*) = 0, 0, own.cost_usd) FROM own_playbooks AS own
                        WHERE own.run = page.id) AS cost_usd
            FROM (SELECT * FROM runs
                WHERE {has_key} AND {has_name} AND id < :before
                    AND (:task ISNULL OR task = :task)
                    AND (:min_reward ISNULL OR reward >= :min_reward)
                    AND (:max_reward ISNULL OR reward <= :max_reward)
                    AND (:since ISNULL OR date(updated / 1000, 'unixepoch') >= :since)
                ORDER BY id DESC LIMIT :limit) AS page
            CROSS JOIN steps ON run = page.id GROUP BY page.id ORDER BY page.id DESC"
        );
        let values = named_params! {
            ":key": filter.key,
            ":name": filter.run,
            ":before": filter.before.unwrap_or(i64::MAX),
            ":task": filter.task,
            ":min_reward": filter.min_reward,
            ":max_reward": filter.max_reward,
            ":since": filter.since.map(|day| day.to_string()),
            ":limit": limit,
        };
        self.query_all(&query, values, read_run)
    }

    /// They are in the order in which they arrived.
    pub fn steps(&self, run: &RunSummary) -> Result<Vec<StepSummary>, StoreError> {
        let query = "SELECT * FROM steps WHERE run = ? ORDER BY id";
        self.query_all(query, [run.number], read_step)
    }

    /// Whether this tier has answered any step.
    pub fn knows_tier(&self, tier: &str) -> Result<bool, StoreError> {
        let query = "SELECT 1 FROM steps WHERE tier = ? LIMIT 1";
        Ok(!self.query_all(query, [tier], |_| Ok(()))?.is_empty())
    }

    /// Returns `None` for a step that is unfinished, or has been deleted since it was listed.
    pub(crate) fn record(&self, step: &StepSummary) -> Result<Option<Record>, StoreError> {
        let read = || {
            // Within a transaction no deletion can take a record's chunks away.
            let snapshot = self.connection.unchecked_transaction()?;
            let known = self.last_record.take();
            let Some(unpacked) = packing::load(&snapshot, step.links.id, known)? else {
                return Ok(None);
            };
            let record = Record::from_bytes(&unpacked.bytes)?;
            self.last_record.set(Some(unpacked));
            Ok(Some(record))
        };
        read().map_err(|error| self.error(error))
    }

    pub(crate) fn query_all<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, StoreError> {
        let statement = self.connection.prepare_cached(query);
        let rows = statement.and_then(|mut statement| statement.query_map(values, read)?.collect());
        rows.map_err(|error| self.error(error))
    }

    pub(crate) fn error(&self, error: rusqlite::Error) -> StoreError {
        FORMAT.error(&self.folder, error)
    }
}

fn read_run(row: &Row<'_>) -> rusqlite::Result<RunSummary> {
    let opening: String = row.get("opening")?;
    Ok(RunSummary {
        run: row.get("name")?,
        number: row.get("id")?,
        key: row.get("key")?,
        task: row.get("task")?,
        opening: Some(opening).filter(|text| !text.is_empty()),
        started: time_text(row.get("started")?),
        updated: time_text(row.get("updated")?),
        reward: row.get("reward")?,
        note: row.get("note")?,
        steps: row.get("steps")?,
        scored_steps: row.get("scored_steps")?,
        calls: row.get("calls")?,
        input_tokens: row.get("input_tokens")?,
        cached_tokens: row.get("cached_tokens")?,
        output_tokens: row.get("output_tokens")?,
        cost_usd: row.get("cost_usd")?,
        salt: row.get("salt")?,
    })
}

pub(crate) fn read_step(row: &Row<'_>) -> rusqlite::Result<StepSummary> {
    let parent: Option<i64> = row.get("parent")?;
    let fresh_price: Option<f64> = row.get("fresh_token_usd")?;
    Ok(StepSummary {
        request: row.get("request")?,
        time: time_text(row.get("time")?),
        path: row.get("path")?,
        outcome: row.get("outcome")?,
        superseded: row.get("is_superseded")?,
        tier: row.get("tier")?,
        reason: row.get("reason")?,
        calls: row.get("calls")?,
        input_tokens: row.get("input_tokens")?,
        cached_tokens: row.get("cached_tokens")?,
        output_tokens: row.get("output_tokens")?,
        cost_usd: row.get("cost_usd")?,
        token_prices: fresh_price.zip(row.get("cached_token_usd")?),
        links: Links {
            id: row.get("id")?,
            prompt: row.get("prompt")?,
            parent: parent.zip(row.get("parent_choice")?),
            may_learn: row.get("may_learn")?,
        },
    })
}
