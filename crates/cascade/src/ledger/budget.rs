//! The daily budget. A call reserves the most that it can cost before it is made, in the file, so the budget holds for
//! calls side by side, for servers that share the file, and through a crash.

use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use rusqlite::{Connection, params};
use tokio::sync::watch;

use super::Ledger;
use crate::database::Writer;

const NANOS_PER_USD: f64 = 1e9;

/// A billion dollars. Sums stay far from overflow.
const MAX_NANOS: i64 = 1_000_000_000_000_000_000;

pub(super) struct Budget {
    daily_nanos: i64,
    /// What this process's calls have reserved, most of which they will give back.
    reserved_nanos: watch::Sender<i64>,
    /// The last day on which the log was told of a denial.
    warned: Mutex<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error("the daily budget has ${left:.4} left, and at its length limit the call could cost ${needed:.4}")]
    Spent { left: f64, needed: f64 },
    #[error("the ledger cannot keep the daily budget: {0}")]
    Unrecorded(String),
}

/// When it is dropped, its two public amounts take the place of what it reserved.
pub(crate) struct Reservation {
    pub(crate) spent_usd: f64,
    /// What the call may have cost besides, which stays reserved for the day.
    pub(crate) unknown_usd: f64,
    ledger: Ledger,
    day: String,
    tier: String,
    nanos: i64,
}

enum Room {
    Reserved,
    /// There may be enough once other calls have settled.
    Held,
}

/// A change to a row of `spending`.
#[derive(Default)]
struct Booking {
    calls: i64,
    spent: i64,
    reserved: i64,
}

fn nanos(usd: f64) -> i64 {
    ((usd * NANOS_PER_USD).round() as i64).min(MAX_NANOS)
}

pub(super) fn usd(nanos: i64) -> f64 {
    nanos as f64 / NANOS_PER_USD
}

fn today() -> String {
    Timestamp::now().strftime("%Y-%m-%d").to_string()
}

impl Booking {
    fn add_to(&self, connection: &Connection, day: &str, tier: &str) -> rusqlite::Result<usize> {
        let upsert = "INSERT INTO spending VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET calls = calls + ?3,
            spent_nano_usd = min(spent_nano_usd + ?4, ?6), reserved_nano_usd = reserved_nano_usd + ?5";
        connection.prepare_cached(upsert)?.execute(params![day, tier, self.calls, self.spent, self.reserved, MAX_NANOS])
    }
}

impl Budget {
    pub(super) fn new(daily_usd: f64) -> Self {
        Self { daily_nanos: nanos(daily_usd), reserved_nanos: watch::Sender::new(0), warned: Mutex::default() }
    }

    fn try_to_reserve(&self, writer: &mut Writer, day: &str, tier: &str, needed: i64) -> Result<Room, Denial> {
        let reserve = |open: &rusqlite::Transaction<'_>| {
            let taken = "SELECT coalesce(sum(spent_nano_usd + reserved_nano_usd), 0) FROM spending WHERE day = ?";
            let left = self.daily_nanos - open.query_row(taken, [day], |row| row.get::<_, i64>(0))?;
            if needed <= left {
                Booking { reserved: needed, ..Booking::default() }.add_to(open, day, tier)?;
            }
            Ok(left)
        };
        let left = writer.commit(reserve).map_err(Denial::Unrecorded)?;
        if needed <= left {
            // Only a settlement is worth waking for.
            self.reserved_nanos.send_if_modified(|reserved| {
                *reserved += needed;
                false
            });
            Ok(Room::Reserved)
        } else if needed <= left + *self.reserved_nanos.borrow() {
            Ok(Room::Held)
        } else {
            let denial = Denial::Spent { left: usd(left.max(0)), needed: usd(needed) };
            if std::mem::replace(&mut *self.warned.lock().unwrap_or_else(PoisonError::into_inner), day.into()) != day {
                tracing::warn!("calls to upstreams are being skipped: {denial}");
            }
            Err(denial)
        }
    }
}

impl Ledger {
    /// Waits while other calls hold the room that this one needs. A call that is free needs none.
    pub(crate) async fn reserve(&self, tier: &str, at_most_usd: f64) -> Result<Reservation, Denial> {
        let needed = nanos(at_most_usd);
        let Some(budget) = self.budget.as_ref().filter(|_| needed > 0) else {
            return Ok(Reservation::new(self.clone(), today(), tier.to_owned(), 0));
        };
        let mut settlements = budget.reserved_nanos.subscribe();
        loop {
            let (ledger, budget, tier, day) = (self.clone(), budget.clone(), tier.to_owned(), today());
            // The job makes the reservation itself, so that it is given back even if nobody waits for it any more.
            let outcome =
                self.database.submit(move |writer| match budget.try_to_reserve(writer, &day, &tier, needed)? {
                    Room::Reserved => Ok(Some(Reservation::new(ledger, day, tier, needed))),
                    Room::Held => Ok(None),
                });
            match outcome.await.map_err(|_| Denial::Unrecorded("its thread has stopped".into()))?? {
                Some(reservation) => return Ok(reservation),
                None => drop(settlements.changed().await),
            }
        }
    }
}

impl Reservation {
    fn new(ledger: Ledger, day: String, tier: String, nanos: i64) -> Self {
        Self { spent_usd: 0.0, unknown_usd: 0.0, ledger, day, tier, nanos }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (day, tier) = (std::mem::take(&mut self.day), std::mem::take(&mut self.tier));
        let (budget, reserved) = (self.ledger.budget.clone(), self.nanos);
        let kept = nanos(self.unknown_usd).min(reserved);
        let booking = Booking { calls: 1, spent: nanos(self.spent_usd), reserved: kept - reserved };
        drop(self.ledger.database.submit(move |writer| {
            writer.commit(|open| booking.add_to(open, &day, &tier)).ok();
            budget.inspect(|budget| budget.reserved_nanos.send_modify(|total| *total -= reserved));
        }));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::{Denial, Ledger};

    #[tokio::test]
    async fn a_call_waits_for_room_and_is_denied_once_there_can_be_none() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let mut first = ledger.reserve("a", 0.7).await.unwrap();
        let mut second = Box::pin(ledger.reserve("a", 0.7));
        assert!(second.as_mut().now_or_never().is_none());
        ledger.record(Vec::new()).await;
        assert!(second.as_mut().now_or_never().is_none());
        first.spent_usd = 0.2;
        drop(first);
        second.await.unwrap().spent_usd = 0.2;
        assert!(matches!(ledger.reserve("b", 0.7).await, Err(Denial::Spent { left: 0.6, .. })));
        assert!(ledger.reserve("free", 0.0).await.is_ok());
    }

    #[tokio::test]
    async fn what_another_process_has_reserved_is_not_available() {
        let folder = tempfile::tempdir().unwrap();
        let [one, other] = [(); 2].map(|()| Ledger::open(folder.path(), Some(1.0)).unwrap());
        let _held = one.reserve("a", 0.7).await.unwrap();
        assert!(matches!(other.reserve("a", 0.7).await, Err(Denial::Spent { .. })));
    }
}
