//! Reads a ledger, even while a server writes to it.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::Date;
use reflexd_database::StoreError;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, Row, params};
use serde_json::{Map, Value};

use super::FORMAT;
use super::cost::nanos_to_usd;

/// The SQL condition that a row is from the first day that counts, or later.
pub(super) const TIME_CONDITION: &str = "date(time / 1000, 'unixepoch') >= ?1";

pub struct LedgerReader {
    pub(super) connection: Connection,
    folder: PathBuf,
    /// The first day that counts. If it is empty, every day sorts after it.
    since: String,
    /// If there is a key, only its rows count.
    pub(super) key: Option<String>,
}

/// The sums over the entries of one kind that took one route.
pub struct RouteTotal {
    pub kind: String,
    pub answered_by: String,
    pub reason: String,
    pub count: i64,
    pub degraded: i64,
    /// The entries that failed, or whose client left.
    pub unanswered: i64,
    pub mean_latency_ms: f64,
    /// The sum of the costs that are known, or `None` if none is.
    pub cost_usd: Option<f64>,
    /// What the last upstream alone would have cost, where that is known. Only the entries that
    /// were answered and not degraded count.
    pub upstream_only_usd: Option<f64>,
}

/// What was spent on one upstream on one day.
pub struct Spending {
    pub day: String,
    pub upstream: String,
    pub calls: i64,
    /// The calls that `spent_usd` leaves out, since the upstream had no prices.
    pub unpriced_calls: i64,
    pub spent_usd: f64,
    /// What is also taken from the budget, for calls that are under way or of unknown cost.
    pub reserved_usd: f64,
}

impl LedgerReader {
    pub fn open(
        folder: &Path,
        since: Option<Date>,
        key: Option<String>,
    ) -> Result<Self, StoreError> {
        let connection = FORMAT
            .open_to_read(folder)
            .map_err(|kind| FORMAT.error(folder, kind))?;
        Ok(Self {
            connection,
            folder: folder.to_owned(),
            since: since.map(|day| day.to_string()).unwrap_or_default(),
            key,
        })
    }

    /// The entries before the one numbered `before`, newest first, each with its `number`.
    pub fn latest_entries(
        &self,
        before: i64,
        count: u32,
    ) -> Result<Vec<Map<String, Value>>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT rowid AS number, * FROM decisions
            WHERE {TIME_CONDITION} AND {key_condition} AND rowid < ?3
            ORDER BY rowid DESC LIMIT ?4"
        );
        let values = params![self.since, self.key, before, count];
        self.query_all(&query, values, row_to_json)
    }

    pub fn routes(&self) -> Result<Vec<RouteTotal>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT iif(kind = 'chat', 'chat', 'decision') AS class, tier, reason, count(*),
                sum(outcome = 'answered' AND cause NOTNULL),
                sum(outcome != 'answered'),
                avg(latency_ms),
                sum(cost_usd),
                sum(iif(outcome = 'answered' AND cause ISNULL
                    AND reason NOT IN ('audit', 'recall', 'playbook'), upstream_only_usd, 0.0))
            FROM decisions WHERE {TIME_CONDITION} AND {key_condition}
            GROUP BY class, tier, reason ORDER BY class, tier != 'local', tier, reason"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(RouteTotal {
                kind: row.get(0)?,
                answered_by: row.get(1)?,
                reason: row.get(2)?,
                count: row.get(3)?,
                degraded: row.get(4)?,
                unanswered: row.get(5)?,
                mean_latency_ms: row.get(6)?,
                cost_usd: row.get(7)?,
                upstream_only_usd: row.get(8)?,
            })
        })
    }

    /// The oldest day comes first.
    pub fn spending(&self) -> Result<Vec<Spending>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT day, tier, sum(calls), sum(unpriced_calls),
                sum(spent_nano_usd), sum(reserved_nano_usd)
            FROM spending WHERE day >= ?1 AND {key_condition}
            GROUP BY day, tier ORDER BY day, tier"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(Spending {
                day: row.get(0)?,
                upstream: row.get(1)?,
                calls: row.get(2)?,
                unpriced_calls: row.get(3)?,
                spent_usd: nanos_to_usd(row.get(4)?),
                reserved_usd: nanos_to_usd(row.get(5)?),
            })
        })
    }

    /// The SQL condition on the key. One condition for both cases would not use the index.
    pub(super) fn key_condition(&self) -> &'static str {
        if self.key.is_some() {
            "key = ?2"
        } else {
            "?2 ISNULL"
        }
    }

    /// The values of `?1` and `?2` in the conditions on the time and the key.
    pub(super) fn filter_values(&self) -> impl Params {
        (&self.since, &self.key)
    }

    pub(super) fn error(&self, error: rusqlite::Error) -> StoreError {
        FORMAT.error(&self.folder, error)
    }

    pub(super) fn query_all<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, StoreError> {
        let run = || -> rusqlite::Result<Vec<T>> {
            let mut statement = self.connection.prepare(query)?;
            statement.query_map(values, read)?.collect()
        };
        run().map_err(|error| self.error(error))
    }
}

pub(super) fn row_to_json(row: &Row<'_>) -> rusqlite::Result<Map<String, Value>> {
    let mut object = Map::new();
    for (index, column) in row.as_ref().column_names().enumerate() {
        let value = cell_to_json(column, row.get_ref(index)?);
        object.insert(column.to_owned(), value);
    }
    Ok(object)
}

fn cell_to_json(column: &str, cell: ValueRef<'_>) -> Value {
    match cell {
        ValueRef::Integer(time) if column == "time" => match Timestamp::from_millisecond(time) {
            Ok(time) => time.to_string().into(),
            Err(_) => Value::Null,
        },
        ValueRef::Integer(flag) if column == "certified" => (flag != 0).into(),
        ValueRef::Integer(integer) => integer.into(),
        ValueRef::Real(real) => real.into(),
        ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
        ValueRef::Null | ValueRef::Blob(_) => Value::Null,
    }
}
