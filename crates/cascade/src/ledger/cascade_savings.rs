//! The tokens and the time that the cascade has saved each key, and the answers that it owes them.

use std::time::Duration;

use reflexd_chat::Reason;
use reflexd_database::StoreError;
use rusqlite::{Connection, params};
use serde::Serialize;

use super::entry::{CHAT, Entry, Outcome};
use super::reader::LedgerReader;

/// The sums of one key's chat turns, or of its decisions.
#[derive(Serialize)]
pub struct CascadeSaving {
    key: String,
    /// The requests that needed no upstream.
    kept: i64,
    tokens: i64,
    /// It is `None` until a call has been timed, and negative if the local work took longer than
    /// the calls that it spared.
    seconds: Option<f64>,
    degraded: i64,
    lost: i64,
}

/// What one request adds to its day.
#[derive(Default)]
struct Addition {
    kept: bool,
    tokens: i64,
    local_time: Duration,
    call_time: Duration,
    degraded: usize,
    lost: usize,
}

impl Addition {
    fn of(first: &Entry, entries: &[Entry]) -> Self {
        let call_time: Duration = entries.iter().map(|entry| entry.upstream_time).sum();
        let is_degraded = |entry: &&Entry| entry.route.degraded.is_some();
        let degraded = entries.iter().filter(is_degraded).count();
        let mut addition = Self::default();

        if first.route.reason == Reason::Audit {
            for entry in entries {
                addition.tokens -= entry.upstream.prompt_tokens as i64;
                addition.tokens -= entry.upstream.generated_tokens as i64;
            }
        }
        match first.outcome {
            Outcome::Failed if degraded > 0 => addition.lost = entries.len(),
            Outcome::Failed | Outcome::Cancelled => {}
            Outcome::Answered if degraded > 0 => addition.degraded = degraded,
            Outcome::Answered if first.route.reason == Reason::Audit => {
                addition.call_time = call_time;
            }
            // A call for one question still carries the whole state, so all must have been kept.
            Outcome::Answered if entries.iter().all(Entry::was_kept) => {
                if let Some(tokens) = first.upstream_only_tokens {
                    addition.kept = true;
                    addition.tokens = tokens as i64;
                    addition.local_time = first.latency;
                }
            }
            // This request shared another's call, so its own part of the wait is not known.
            Outcome::Answered if call_time.is_zero() => {}
            Outcome::Answered => {
                addition.call_time = call_time;
                addition.local_time = first.latency.saturating_sub(call_time);
            }
        }
        addition
    }
}

/// `entries` are those of one request, or of one audit.
pub(super) fn add_request(entries: &[Entry], connection: &Connection) -> rusqlite::Result<()> {
    let Some(first) = entries.first() else {
        return Ok(());
    };
    // These would be written without the cascade too, and their calls are unlike a turn's.
    if matches!(first.route.reason, Reason::Recall | Reason::Playbook) {
        return Ok(());
    }
    let addition = Addition::of(first, entries);
    let kind = if first.kind == CHAT { CHAT } else { "decision" };
    let upsert = "INSERT INTO cascade_savings
        VALUES (date(?1, 'unixepoch'), ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
        ON CONFLICT DO UPDATE SET
            kept = kept + ?4,
            tokens = tokens + ?5,
            local_seconds = local_seconds + ?6,
            called = called + ?7,
            call_seconds = call_seconds + ?8,
            degraded = degraded + ?9,
            lost = lost + ?10";
    connection.prepare_cached(upsert)?.execute(params![
        first.time.as_second(),
        first.key,
        kind,
        addition.kept,
        addition.tokens,
        addition.local_time.as_secs_f64(),
        !addition.call_time.is_zero(),
        addition.call_time.as_secs_f64(),
        addition.degraded as i64,
        addition.lost as i64,
    ])?;
    Ok(())
}

impl LedgerReader {
    /// Turns and decisions are apart, since their calls take very different times.
    pub fn cascade_savings(&self) -> Result<Vec<CascadeSaving>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT key, sum(kept), sum(tokens),
                sum(kept) * total(call_seconds) / nullif(sum(called), 0) - total(local_seconds),
                sum(degraded), sum(lost)
            FROM cascade_savings WHERE day >= ?1 AND {key_condition}
            GROUP BY key, kind ORDER BY key, kind"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(CascadeSaving {
                key: row.get(0)?,
                kept: row.get(1)?,
                tokens: row.get(2)?,
                seconds: row.get(3)?,
                degraded: row.get(4)?,
                lost: row.get(5)?,
            })
        })
    }
}
