//! The daily budgets of the server and of each API key.
//!
//! Before a call is made, the most that it can cost is reserved in the ledger's file. So the
//! budgets hold for concurrent calls, for servers that share the file, and through a crash.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use reflexd_database::Writer;
use reflexd_wire::Caller;
use rusqlite::{Connection, params};
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::Ledger;
use super::cost::{MAX_NANOS, nanos_to_usd, usd_to_nanos};

#[derive(Default)]
pub(super) struct Budget {
    daily_nanos: Option<i64>,
    /// What this process's calls have reserved for each key, most of which they will give back.
    reserved_nanos: watch::Sender<HashMap<String, i64>>,
    /// For each budget, the last day on which the log was told that it is spent.
    last_warned: Mutex<HashMap<Option<String>, String>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BudgetError {
    #[error(
        "{whose} daily budget has ${left:.4} left, and at its length limit the call could cost \
         ${needed:.4}"
    )]
    Spent {
        whose: &'static str,
        left: f64,
        needed: f64,
    },
    #[error("the ledger cannot keep the daily budget: {0}")]
    Unrecorded(String),
}

/// The primary key of a row of the table `spending`.
#[derive(Clone, Default)]
struct Account {
    day: String,
    upstream: String,
    key: String,
}

/// One key's daily limit, or without a key the server's.
struct Limit {
    key: Option<String>,
    nanos: i64,
}

/// Money that is set aside for one call. When it is dropped, the amounts in its public fields take
/// the place of what it reserved.
pub(crate) struct Reservation {
    pub(crate) is_used: bool,
    pub(crate) spent_usd: f64,
    /// The call has cost something, but its upstream has no prices.
    pub(crate) is_unpriced: bool,
    /// What the call may have cost beyond `spent_usd`. This stays reserved for the day.
    pub(crate) unknown_usd: f64,
    ledger: Ledger,
    account: Account,
    nanos: i64,
}

enum Admission {
    Reserved,
    /// There may be enough once other calls have settled.
    Wait,
}

/// A change to a row of `spending`.
#[derive(Default)]
struct Booking {
    calls: i64,
    unpriced_calls: i64,
    spent_nanos: i64,
    reserved_nanos: i64,
}

impl Account {
    fn today(upstream: &str, caller: &Caller) -> Self {
        Self {
            day: Timestamp::now().strftime("%Y-%m-%d").to_string(),
            upstream: upstream.to_owned(),
            key: caller.name.clone(),
        }
    }

    fn book(&self, connection: &Connection, booking: &Booking) -> rusqlite::Result<()> {
        let upsert = "INSERT INTO spending VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?8)
            ON CONFLICT DO UPDATE SET
                calls = calls + ?3,
                unpriced_calls = unpriced_calls + ?8,
                spent_nano_usd = min(spent_nano_usd + ?4, ?7),
                reserved_nano_usd = reserved_nano_usd + ?5";
        connection.prepare_cached(upsert)?.execute(params![
            self.day,
            self.upstream,
            booking.calls,
            booking.spent_nanos,
            booking.reserved_nanos,
            self.key,
            MAX_NANOS,
            booking.unpriced_calls,
        ])?;
        Ok(())
    }

    /// Reserves `needed` if it fits under every limit. Returns the limits that it would exceed,
    /// each with what it has left.
    fn reserve<'a>(
        &self,
        connection: &Connection,
        limits: &'a [Limit],
        needed: i64,
    ) -> rusqlite::Result<Vec<(&'a Limit, i64)>> {
        let mut exceeded = Vec::new();
        for limit in limits {
            let left = limit.left(connection, &self.day)?;
            if needed > left {
                exceeded.push((limit, left));
            }
        }

        if exceeded.is_empty() {
            let booking = Booking {
                reserved_nanos: needed,
                ..Booking::default()
            };
            self.book(connection, &booking)?;
        }
        Ok(exceeded)
    }
}

impl Limit {
    fn left(&self, connection: &Connection, day: &str) -> rusqlite::Result<i64> {
        let query = "SELECT coalesce(sum(spent_nano_usd + reserved_nano_usd), 0) FROM spending
            WHERE day = ?1 AND (?2 ISNULL OR key = ?2)";
        let taken: i64 = connection.query_row(query, params![day, self.key], |row| row.get(0))?;
        Ok(self.nanos - taken)
    }
}

impl Budget {
    pub(super) fn new(daily_usd: Option<f64>) -> Self {
        Self {
            daily_nanos: daily_usd.map(usd_to_nanos),
            ..Self::default()
        }
    }

    fn limits(&self, caller: &Caller) -> Vec<Limit> {
        let mut limits = Vec::new();
        if let Some(usd) = caller.daily_budget_usd {
            limits.push(Limit {
                key: Some(caller.name.clone()),
                nanos: usd_to_nanos(usd),
            });
        }
        if let Some(nanos) = self.daily_nanos {
            limits.push(Limit { key: None, nanos });
        }
        limits
    }

    fn reserved_by_this_process(&self, limit: &Limit) -> i64 {
        let reserved = self.reserved_nanos.borrow();
        match &limit.key {
            Some(key) => reserved.get(key).copied().unwrap_or(0),
            None => reserved.values().sum(),
        }
    }

    fn try_to_reserve(
        &self,
        writer: &mut Writer,
        account: &Account,
        limits: &[Limit],
        needed: i64,
    ) -> Result<Admission, BudgetError> {
        let exceeded = writer
            .commit(|transaction| account.reserve(transaction, limits, needed))
            .map_err(BudgetError::Unrecorded)?;
        if exceeded.is_empty() {
            // This wakes nobody, since only a settlement can make room.
            self.reserved_nanos.send_if_modified(|reserved| {
                *reserved.entry(account.key.clone()).or_default() += needed;
                false
            });
            return Ok(Admission::Reserved);
        }

        for (limit, left) in exceeded {
            if needed > left + self.reserved_by_this_process(limit) {
                let error = BudgetError::Spent {
                    whose: if limit.key.is_some() {
                        "the key's"
                    } else {
                        "the"
                    },
                    left: nanos_to_usd(left.max(0)),
                    needed: nanos_to_usd(needed),
                };
                self.warn_once_a_day(limit, &account.day, &error);
                return Err(error);
            }
        }
        Ok(Admission::Wait)
    }

    fn warn_once_a_day(&self, limit: &Limit, day: &str, error: &BudgetError) {
        let mut last_warned = self
            .last_warned
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let last_day = last_warned.insert(limit.key.clone(), day.to_owned());
        if last_day.as_deref() != Some(day) {
            tracing::warn!(
                key = limit.key,
                "calls to upstreams are being skipped: {error}"
            );
        }
    }
}

impl Ledger {
    pub(crate) fn has_budget_for(&self, caller: &Caller) -> bool {
        !self.budget.limits(caller).is_empty()
    }

    /// Waits while other calls hold the part of the budget that this one needs. A free call never
    /// waits. A call that waits gives up its concurrency `slot`, so that another key can use it.
    pub(crate) async fn reserve(
        &self,
        upstream: &str,
        caller: &Caller,
        max_usd: f64,
        slot: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<Reservation, BudgetError> {
        let needed = usd_to_nanos(max_usd);
        if needed == 0 || !self.has_budget_for(caller) {
            let account = Account::today(upstream, caller);
            return Ok(Reservation::new(self.clone(), account, 0));
        }

        let mut settlements = self.budget.reserved_nanos.subscribe();
        loop {
            if let Some(reservation) = self.try_to_reserve(upstream, caller, needed).await? {
                return Ok(reservation);
            }
            *slot = None;
            settlements.changed().await.ok();
        }
    }

    /// Returns `None` if the call must wait for others to settle.
    async fn try_to_reserve(
        &self,
        upstream: &str,
        caller: &Caller,
        needed: i64,
    ) -> Result<Option<Reservation>, BudgetError> {
        let ledger = self.clone();
        let account = Account::today(upstream, caller);
        let limits = self.budget.limits(caller);

        // The job makes the `Reservation` itself, so that the money is given back even if nobody
        // waits for the job any more.
        let job = move |writer: &mut Writer| {
            let budget = &ledger.budget;
            match budget.try_to_reserve(writer, &account, &limits, needed)? {
                Admission::Reserved => Ok(Some(Reservation::new(ledger, account, needed))),
                Admission::Wait => Ok(None),
            }
        };
        match self.database.submit(job).await {
            Ok(result) => result,
            Err(_) => Err(BudgetError::Unrecorded("its thread has stopped".into())),
        }
    }
}

impl Reservation {
    fn new(ledger: Ledger, account: Account, nanos: i64) -> Self {
        Self {
            is_used: false,
            spent_usd: 0.0,
            is_unpriced: false,
            unknown_usd: 0.0,
            ledger,
            account,
            nanos,
        }
    }

    fn add_to_totals(&self) {
        let labels = [self.account.key.clone(), self.account.upstream.clone()];
        let mut totals = self.ledger.totals();
        if self.is_unpriced {
            *totals.unpriced_calls.entry(labels).or_default() += 1;
        } else {
            *totals.spent_usd.entry(labels).or_default() += self.spent_usd;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.add_to_totals();

        let reserved = self.nanos;
        let still_reserved = usd_to_nanos(self.unknown_usd).min(reserved);
        let booking = Booking {
            calls: self.is_used.into(),
            unpriced_calls: self.is_unpriced.into(),
            spent_nanos: usd_to_nanos(self.spent_usd),
            reserved_nanos: still_reserved - reserved,
        };
        let account = std::mem::take(&mut self.account);
        let budget = Arc::clone(&self.ledger.budget);
        self.ledger.database.submit(move |writer| {
            writer
                .commit(|transaction| account.book(transaction, &booking))
                .ok();
            budget
                .reserved_nanos
                .send_modify(|by_key| *by_key.entry(account.key).or_default() -= reserved);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;
    use tokio::sync::Semaphore;

    use super::{BudgetError, Caller, Ledger};

    #[tokio::test]
    async fn a_call_waits_for_room_and_is_denied_once_there_can_be_none() {
        let folder = tempfile::tempdir().unwrap();
        let anyone = Caller::default();
        let ledger = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let mut first = ledger.reserve("a", &anyone, 0.7, &mut None).await.unwrap();

        let slots = Arc::new(Semaphore::new(1));
        let mut slot = Arc::clone(&slots).try_acquire_owned().ok();
        let mut second = Box::pin(ledger.reserve("a", &anyone, 0.7, &mut slot));
        assert!(second.as_mut().now_or_never().is_none());
        // The writer works in order, so after this it has tried the second reservation.
        ledger.record(Vec::new()).await;
        assert!(second.as_mut().now_or_never().is_none());
        assert_eq!(slots.available_permits(), 1);

        first.spent_usd = 0.2;
        drop(first);
        let mut second = second.await.unwrap();
        second.spent_usd = 0.2;
        drop(second);

        assert!(matches!(
            ledger.reserve("b", &anyone, 0.7, &mut None).await,
            Err(BudgetError::Spent { left: 0.6, .. })
        ));
        assert!(
            ledger
                .reserve("free", &anyone, 0.0, &mut None)
                .await
                .is_ok()
        );
    }

    #[tokio::test]
    async fn what_another_process_has_reserved_is_not_available() {
        let folder = tempfile::tempdir().unwrap();
        let anyone = Caller::default();
        let one = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let other = Ledger::open(folder.path(), Some(1.0)).unwrap();

        let _held = one.reserve("a", &anyone, 0.7, &mut None).await.unwrap();
        assert!(matches!(
            other.reserve("a", &anyone, 0.7, &mut None).await,
            Err(BudgetError::Spent { .. })
        ));
    }

    #[tokio::test]
    async fn a_call_must_fit_both_its_key_s_budget_and_the_server_s() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let caller = |name: &str| Caller {
            name: name.into(),
            daily_budget_usd: Some(0.6),
            ..Caller::default()
        };
        let ana = caller("ana");
        let ben = caller("ben");
        let mut first = ledger.reserve("a", &ana, 0.5, &mut None).await.unwrap();
        first.spent_usd = 0.5;
        drop(first);

        assert!(matches!(
            ledger.reserve("a", &ana, 0.2, &mut None).await,
            Err(BudgetError::Spent {
                whose: "the key's",
                ..
            })
        ));
        assert!(matches!(
            ledger.reserve("a", &ben, 0.6, &mut None).await,
            Err(BudgetError::Spent { whose: "the", .. })
        ));
        assert!(ledger.reserve("a", &ben, 0.5, &mut None).await.is_ok());
    }
}
