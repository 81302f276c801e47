//! The ledger's sums over time.

use jiff::Timestamp;
use rusqlite::params;
use serde::Serialize;

use super::Journal;
use super::budget::usd;
use crate::database::StoreError;

/// What one key spent on one UTC day, and what the last tier alone would have cost it.
#[derive(Serialize)]
pub struct Balance {
    day: String,
    key: String,
    answers: i64,
    kept: i64,
    spent_usd: f64,
    upstream_only_usd: f64,
    /// The calls that the dollars leave out.
    unpriced_calls: i64,
}

/// One question's answers in one span of time.
#[derive(Serialize)]
pub struct Stretch {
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
    /// The loosest that was asked for.
    max_loss: Option<f64>,
}

impl Journal {
    /// Oldest first.
    pub fn balances(&self) -> Result<Vec<Balance>, StoreError> {
        let own = self.own();
        let query = format!(
            "SELECT day, key, sum(answers), sum(kept), sum(spent), total(worth), sum(unpriced) FROM (
                SELECT date(minute / 1440 * 86400, 'unixepoch') AS day, key, sum(answers) AS answers, sum(kept) AS kept,
                    0 AS spent, total(upstream_only_usd) AS worth, 0 AS unpriced
                FROM minutes WHERE minute >= coalesce(unixepoch(?1) / 60, 0) AND {own} GROUP BY minute / 1440, key
                UNION ALL SELECT day, key, 0, 0, spent_nano_usd, 0, unpriced_calls FROM spending WHERE day >= ?1 AND {own}
            ) GROUP BY day, key ORDER BY day, key"
        );
        self.collect(&query, self.filter(), |row| {
            let (day, key, answers, kept, spent, upstream_only_usd, unpriced_calls) =
                row.try_into()?;
            Ok(Balance {
                day,
                key,
                answers,
                kept,
                spent_usd: usd(spent),
                upstream_only_usd,
                unpriced_calls,
            })
        })
    }

    /// For the last `spans` of so many minutes each, by head and then by time.
    pub fn stretches(&self, spans: u32, minutes: u32) -> Result<Vec<Stretch>, StoreError> {
        let first = (Timestamp::now().as_second() / 60 / i64::from(minutes) + 1 - i64::from(spans))
            * i64::from(minutes);
        let query = format!(
            "SELECT head, key, minute / ?3 * ?3 * 60 AS start, sum(answers), sum(kept), sum(sampled), sum(lost), max(max_loss)
            FROM minutes WHERE minute >= ?1 AND head != '' AND {} GROUP BY head, start ORDER BY head, start",
            self.own()
        );
        self.collect(&query, params![first, self.key, minutes], |row| {
            let (head, key, start, answers, kept, sampled, lost, max_loss) = row.try_into()?;
            Ok(Stretch {
                head,
                key,
                start,
                answers,
                kept,
                sampled,
                lost,
                max_loss,
            })
        })
    }
}
