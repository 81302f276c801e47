//! What the prefix cache has saved each key, summed by day.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use reflexd_database::StoreError;
use rusqlite::{Connection, params};
use serde::Serialize;

use super::Ledger;
use super::reader::LedgerReader;

/// The sums of one request, or of many.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CacheSaving {
    pub(crate) prompt_tokens: i64,
    pub(crate) cached_tokens: i64,
    /// The cached tokens that `seconds` covers.
    pub(crate) timed_tokens: i64,
    pub(crate) seconds: f64,
    /// The cached tokens that `usd` covers.
    pub(crate) priced_tokens: i64,
    pub(crate) usd: f64,
}

#[derive(Serialize)]
pub struct KeyCacheSaving {
    key: String,
    #[serde(flatten)]
    saving: CacheSaving,
}

/// The sums that wait for the writer, by key.
#[derive(Default)]
pub(super) struct Unwritten(Mutex<BTreeMap<String, CacheSaving>>);

impl Unwritten {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, CacheSaving>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AddAssign for CacheSaving {
    fn add_assign(&mut self, more: Self) {
        self.prompt_tokens += more.prompt_tokens;
        self.cached_tokens += more.cached_tokens;
        self.timed_tokens += more.timed_tokens;
        self.seconds += more.seconds;
        self.priced_tokens += more.priced_tokens;
        self.usd += more.usd;
    }
}

impl CacheSaving {
    fn add_to_today(&self, key: &str, connection: &Connection) -> rusqlite::Result<()> {
        let upsert = "INSERT INTO cache_savings
            VALUES (date(?1, 'unixepoch'), ?2, ?3, ?4, ?5, ?6, ?7, ?8)
            ON CONFLICT DO UPDATE SET
                prompt_tokens = prompt_tokens + ?3,
                cached_tokens = cached_tokens + ?4,
                timed_tokens = timed_tokens + ?5,
                seconds = seconds + ?6,
                priced_tokens = priced_tokens + ?7,
                usd = usd + ?8";
        connection.prepare_cached(upsert)?.execute(params![
            Timestamp::now().as_second(),
            key,
            self.prompt_tokens,
            self.cached_tokens,
            self.timed_tokens,
            self.seconds,
            self.priced_tokens,
            self.usd,
        ])?;
        Ok(())
    }
}

impl Ledger {
    /// Returns at once. At most one such write is queued at a time, so that a flood of requests
    /// cannot hold up the rows that replies wait for.
    pub(crate) fn record_cache_saving(&self, key: &str, saving: CacheSaving) {
        let mut waiting = self.unwritten.lock();
        let is_queued = !waiting.is_empty();
        *waiting.entry(key.to_owned()).or_default() += saving;
        drop(waiting);
        if is_queued {
            return;
        }

        let unwritten = Arc::clone(&self.unwritten);
        self.database.submit(move |writer| {
            let savings = std::mem::take(&mut *unwritten.lock());
            writer.commit(|transaction| {
                for (key, saving) in &savings {
                    saving.add_to_today(key, transaction)?;
                }
                Ok(())
            })
        });
    }
}

impl LedgerReader {
    pub fn cache_savings(&self) -> Result<Vec<KeyCacheSaving>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT key, sum(prompt_tokens), sum(cached_tokens), sum(timed_tokens), total(seconds),
                sum(priced_tokens), total(usd)
            FROM cache_savings WHERE day >= ?1 AND {key_condition} GROUP BY key ORDER BY key"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(KeyCacheSaving {
                key: row.get(0)?,
                saving: CacheSaving {
                    prompt_tokens: row.get(1)?,
                    cached_tokens: row.get(2)?,
                    timed_tokens: row.get(3)?,
                    seconds: row.get(4)?,
                    priced_tokens: row.get(5)?,
                    usd: row.get(6)?,
                },
            })
        })
    }
}
