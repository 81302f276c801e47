//! Reads a ledger, also while a server writes to it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::Date;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, Row};
use serde_json::{Map, Value, json};

use super::FORMAT;
use super::budget::usd;
use crate::database::{self, Problem, StoreError};

pub struct Journal {
    connection: Connection,
    folder: PathBuf,
    /// The first day that counts. Any text sorts after the empty one.
    since: String,
    /// The one key whose rows count.
    pub(super) key: Option<String>,
}

/// The entries of one kind that took one route.
pub struct RouteTotal {
    pub kind: String,
    pub tier: String,
    pub reason: String,
    pub count: i64,
    pub degraded: i64,
    /// Those that failed, or whose client left.
    pub unanswered: i64,
    pub mean_latency_ms: f64,
    /// Of those whose cost is known. `None` if no one's is.
    pub cost_usd: Option<f64>,
    /// Likewise, and only of those that were answered and not degraded.
    pub upstream_only_usd: Option<f64>,
}

pub struct Spending {
    pub day: String,
    pub tier: String,
    pub calls: i64,
    /// Those that `spent_usd` leaves out, since the tier had no prices.
    pub unpriced_calls: i64,
    pub spent_usd: f64,
    /// What calls under way, and those whose cost is unknown, take from the budget besides.
    pub reserved_usd: f64,
}

const IN_RANGE: &str = "date(time / 1000, 'unixepoch') >= ?1";

impl Journal {
    pub fn open(
        folder: &Path,
        since: Option<Date>,
        key: Option<String>,
    ) -> Result<Self, StoreError> {
        let connection = FORMAT.blame(folder, database::open_to_read(folder, &FORMAT))?;
        Ok(Self {
            connection,
            folder: folder.to_owned(),
            since: since.map(|day| day.to_string()).unwrap_or_default(),
            key,
        })
    }

    /// The condition on the key. Each has its own text, so that the index is used.
    pub(super) fn own(&self) -> &'static str {
        if self.key.is_some() {
            "key = ?2"
        } else {
            "?2 ISNULL"
        }
    }

    pub(super) fn filter(&self) -> impl Params {
        (&self.since, &self.key)
    }

    /// The newest entries before the one numbered `before`, newest first, each with its `number`.
    pub fn latest(&self, before: i64, count: u32) -> Result<Vec<Map<String, Value>>, StoreError> {
        let query = format!(
            "SELECT rowid AS number, * FROM decisions WHERE {IN_RANGE} AND {} AND rowid < ?3 ORDER BY rowid DESC LIMIT ?4",
            self.own()
        );
        self.collect(&query, (&self.since, &self.key, before, count), as_json)
    }

    pub fn routes(&self) -> Result<Vec<RouteTotal>, StoreError> {
        let query = format!(
            "SELECT iif(kind = 'chat', 'chat', 'decision') AS class, tier, reason, count(*),
                sum(outcome = 'answered' AND cause NOTNULL), sum(outcome != 'answered'), avg(latency_ms), sum(cost_usd),
                sum(iif(outcome = 'answered' AND cause ISNULL AND reason != 'audit', upstream_only_usd, 0.0))
            FROM decisions WHERE {IN_RANGE} AND {} GROUP BY class, tier, reason ORDER BY class, tier != 'local', tier, reason",
            self.own()
        );
        self.collect(&query, self.filter(), |row| {
            let (
                kind,
                tier,
                reason,
                count,
                degraded,
                unanswered,
                mean_latency_ms,
                cost_usd,
                upstream_only_usd,
            ) = row.try_into()?;
            Ok(RouteTotal {
                kind,
                tier,
                reason,
                count,
                degraded,
                unanswered,
                mean_latency_ms,
                cost_usd,
                upstream_only_usd,
            })
        })
    }

    /// Oldest first.
    pub fn spending(&self) -> Result<Vec<Spending>, StoreError> {
        let query = format!(
            "SELECT day, tier, sum(calls), sum(unpriced_calls), sum(spent_nano_usd), sum(reserved_nano_usd) FROM spending
            WHERE day >= ?1 AND {} GROUP BY day, tier ORDER BY day, tier",
            self.own()
        );
        self.collect(&query, self.filter(), |row| {
            let (day, tier, calls, unpriced_calls, spent, reserved) = row.try_into()?;
            Ok(Spending {
                day,
                tier,
                calls,
                unpriced_calls,
                spent_usd: usd(spent),
                reserved_usd: usd(reserved),
            })
        })
    }

    /// Writes a line of JSON for each entry. The inner error is `out`'s.
    pub fn export_entries(&self, out: &mut impl Write) -> Result<io::Result<()>, StoreError> {
        self.export(
            &format!(
                "SELECT * FROM decisions WHERE {IN_RANGE} AND {} ORDER BY rowid",
                self.own()
            ),
            |entry| writeln!(out, "{}", Value::Object(entry)),
        )
    }

    /// Writes a line of JSON for each conversation, a turn at a time, since one can be far larger than memory.
    pub fn export_trajectories(&self, out: &mut impl Write) -> Result<io::Result<()>, StoreError> {
        let query = format!(
            "SELECT trajectories.* FROM
                (SELECT conversation AS name, min(rowid) AS start FROM trajectories WHERE {IN_RANGE} AND {own} GROUP BY name)
            JOIN trajectories ON conversation = name AND {own} ORDER BY start, trajectories.rowid",
            own = self.own()
        );
        let mut open = None;
        let written = self.export(&query, |mut turn| {
            let conversation = turn.shift_remove("conversation");
            match (&open, &conversation) {
                (last, next) if last == next => write!(out, ",")?,
                (None, next) => write!(out, r#"{{"conversation":{},"turns":["#, json!(next))?,
                (Some(_), next) => {
                    write!(out, "]}}\n{{\"conversation\":{},\"turns\":[", json!(next))?
                }
            }
            open = conversation;
            for text in ["body", "reply"] {
                turn[text] = turn[text]
                    .as_str()
                    .and_then(|json| serde_json::from_str(json).ok())
                    .unwrap_or(turn[text].take());
            }
            write!(out, "{}", Value::Object(turn))
        })?;
        Ok(written.and_then(|()| open.map_or(Ok(()), |_| writeln!(out, "]}}"))))
    }

    pub(super) fn collect<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, StoreError> {
        let rows = self
            .connection
            .prepare(query)
            .and_then(|mut query| query.query_map(values, read)?.collect());
        FORMAT.blame(&self.folder, rows.map_err(Problem::from))
    }

    fn export(
        &self,
        query: &str,
        mut write: impl FnMut(Map<String, Value>) -> io::Result<()>,
    ) -> Result<io::Result<()>, StoreError> {
        let mut export = || {
            let mut query = self.connection.prepare(query)?;
            for row in query.query_map(self.filter(), as_json)? {
                if let Err(error) = write(row?) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(()))
        };
        FORMAT.blame(&self.folder, export())
    }
}

fn as_json(row: &Row<'_>) -> rusqlite::Result<Map<String, Value>> {
    let member = |(index, name): (usize, &str)| {
        let value = match row.get_ref(index)? {
            ValueRef::Integer(time) if name == "time" => {
                json!(
                    Timestamp::from_millisecond(time)
                        .ok()
                        .map(|time| time.to_string())
                )
            }
            ValueRef::Integer(flag) if name == "certified" => (flag != 0).into(),
            ValueRef::Integer(integer) => integer.into(),
            ValueRef::Real(real) => real.into(),
            ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
            ValueRef::Null | ValueRef::Blob(_) => Value::Null,
        };
        Ok((name.to_owned(), value))
    };
    row.as_ref()
        .column_names()
        .enumerate()
        .map(member)
        .collect()
}
