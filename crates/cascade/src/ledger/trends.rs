//! The ledger's sums over time, which the dashboard charts.

use jiff::Timestamp;
use reflexd_database::StoreError;
use rusqlite::params;
use serde::Serialize;

use super::cost::nanos_to_usd;
use super::reader::LedgerReader;

/// What one key spent on one UTC day, and what the last upstream alone would have cost it.
#[derive(Serialize)]
pub struct DailyBalance {
    day: String,
    key: String,
    answers: i64,
    kept: i64,
    spent_usd: f64,
    upstream_only_usd: f64,
    /// The calls that the sums in dollars leave out.
    unpriced_calls: i64,
}

/// One question's answers in one span of time.
#[derive(Serialize)]
pub struct HeadInterval {
    #[serde(skip)]
    pub head: String,
    #[serde(skip)]
    pub key: String,
    /// Seconds since the Unix epoch.
    start: i64,
    pub answers: i64,
    kept: i64,
    sampled: i64,
    lost: i64,
    /// The loosest loss budget that was asked for.
    max_loss: Option<f64>,
}

impl LedgerReader {
    /// The oldest day comes first.
    pub fn balances(&self) -> Result<Vec<DailyBalance>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT day, key, sum(answers), sum(kept), sum(spent), total(worth), sum(unpriced)
            FROM (
                SELECT date(minute / 1440 * 86400, 'unixepoch') AS day, key,
                    sum(answers) AS answers, sum(kept) AS kept,
                    0 AS spent, total(upstream_only_usd) AS worth, 0 AS unpriced
                FROM minutes WHERE minute >= coalesce(unixepoch(?1) / 60, 0) AND {key_condition}
                GROUP BY minute / 1440, key
                UNION ALL
                SELECT day, key, 0, 0, spent_nano_usd, 0, unpriced_calls
                FROM spending WHERE day >= ?1 AND {key_condition}
            ) GROUP BY day, key ORDER BY day, key"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(DailyBalance {
                day: row.get(0)?,
                key: row.get(1)?,
                answers: row.get(2)?,
                kept: row.get(3)?,
                spent_usd: nanos_to_usd(row.get(4)?),
                upstream_only_usd: row.get(5)?,
                unpriced_calls: row.get(6)?,
            })
        })
    }

    /// The sums for the last `spans` spans of `minutes` each, sorted by head and then by time.
    pub fn head_series(&self, spans: u32, minutes: u32) -> Result<Vec<HeadInterval>, StoreError> {
        let current_span = Timestamp::now().as_second() / 60 / i64::from(minutes);
        let first_span = current_span + 1 - i64::from(spans);
        let first_minute = first_span * i64::from(minutes);

        let key_condition = self.key_condition();
        let query = format!(
            "SELECT head, key, minute / ?3 * ?3 * 60 AS start,
                sum(answers), sum(kept), sum(sampled), sum(lost), max(max_loss)
            FROM minutes WHERE minute >= ?1 AND head != '' AND {key_condition}
            GROUP BY head, start ORDER BY head, start"
        );
        self.query_all(&query, params![first_minute, self.key, minutes], |row| {
            Ok(HeadInterval {
                head: row.get(0)?,
                key: row.get(1)?,
                start: row.get(2)?,
                answers: row.get(3)?,
                kept: row.get(4)?,
                sampled: row.get(5)?,
                lost: row.get(6)?,
                max_loss: row.get(7)?,
            })
        })
    }
}
