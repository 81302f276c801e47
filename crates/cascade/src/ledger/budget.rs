//! The daily budgets of the server and of each key. A call reserves the most that it can cost before it is made, in the
//! file, so they hold for calls side by side, for servers that share the file, and through a crash.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use reflexd_wire::Caller;
use rusqlite::{Connection, params};
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::Ledger;
use crate::database::Writer;

const NANOS_PER_USD: f64 = 1e9;

/// A billion dollars. Sums stay far from overflow.
const MAX_NANOS: i64 = 1_000_000_000_000_000_000;

#[derive(Default)]
pub(super) struct Budget {
    daily_nanos: Option<i64>,
    /// What this process's calls have reserved for each key, most of which they will give back.
    reserved_nanos: watch::Sender<HashMap<String, i64>>,
    /// For each budget, the last day on which the log was told of a denial.
    warned: Mutex<HashMap<Option<String>, String>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error(
        "{whose} daily budget has ${left:.4} left, and at its length limit the call could cost ${needed:.4}"
    )]
    Spent {
        whose: &'static str,
        left: f64,
        needed: f64,
    },
    #[error("the ledger cannot keep the daily budget: {0}")]
    Unrecorded(String),
}

/// Names a row of `spending`.
#[derive(Clone, Default)]
struct Account {
    day: String,
    tier: String,
    key: String,
}

/// The server's budget, or a key's.
struct Cap {
    key: Option<String>,
    nanos: i64,
}

/// When it is dropped, its public amounts take the place of what it reserved.
pub(crate) struct Reservation {
    pub(crate) is_used: bool,
    pub(crate) spent_usd: f64,
    /// The call has cost something, but its tier has no prices.
    pub(crate) is_unpriced: bool,
    /// What the call may have cost besides, which stays reserved for the day.
    pub(crate) unknown_usd: f64,
    ledger: Ledger,
    account: Account,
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
    unpriced_calls: i64,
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
    fn add_to(
        &self,
        connection: &Connection,
        Account { day, tier, key }: &Account,
    ) -> rusqlite::Result<usize> {
        let upsert = "INSERT INTO spending VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?8) ON CONFLICT DO UPDATE SET
            calls = calls + ?3, unpriced_calls = unpriced_calls + ?8,
            spent_nano_usd = min(spent_nano_usd + ?4, ?7), reserved_nano_usd = reserved_nano_usd + ?5";
        let values = params![
            day,
            tier,
            self.calls,
            self.spent,
            self.reserved,
            key,
            MAX_NANOS,
            self.unpriced_calls
        ];
        connection.prepare_cached(upsert)?.execute(values)
    }
}

impl Cap {
    fn left(&self, connection: &Connection, day: &str) -> rusqlite::Result<i64> {
        let taken = "SELECT coalesce(sum(spent_nano_usd + reserved_nano_usd), 0) FROM spending
            WHERE day = ?1 AND (?2 ISNULL OR key = ?2)";
        Ok(self.nanos
            - connection.query_row(taken, params![day, self.key], |row| row.get::<_, i64>(0))?)
    }
}

impl Budget {
    pub(super) fn new(daily_usd: Option<f64>) -> Self {
        Self {
            daily_nanos: daily_usd.map(nanos),
            ..Self::default()
        }
    }

    fn caps(&self, caller: &Caller) -> Vec<Cap> {
        let own = caller.daily_budget_usd.map(|usd| Cap {
            key: Some(caller.name.clone()),
            nanos: nanos(usd),
        });
        own.into_iter()
            .chain(self.daily_nanos.map(|nanos| Cap { key: None, nanos }))
            .collect()
    }

    fn held_against(&self, cap: &Cap) -> i64 {
        let reserved = self.reserved_nanos.borrow();
        cap.key.as_ref().map_or_else(
            || reserved.values().sum(),
            |key| reserved.get(key).copied().unwrap_or(0),
        )
    }

    fn try_to_reserve(
        &self,
        writer: &mut Writer,
        account: &Account,
        caps: &[Cap],
        needed: i64,
    ) -> Result<Room, Denial> {
        let reserve = |open: &rusqlite::Transaction<'_>| {
            let left: Vec<i64> = caps
                .iter()
                .map(|cap| cap.left(open, &account.day))
                .collect::<Result<_, _>>()?;
            let fits = left.iter().all(|&left| needed <= left);
            if fits {
                Booking {
                    reserved: needed,
                    ..Booking::default()
                }
                .add_to(open, account)?;
            }
            Ok((fits, left))
        };
        let (fits, left) = writer.commit(reserve).map_err(Denial::Unrecorded)?;
        if fits {
            // Only a settlement is worth waking for.
            self.reserved_nanos.send_if_modified(|reserved| {
                *reserved.entry(account.key.clone()).or_default() += needed;
                false
            });
            return Ok(Room::Reserved);
        }
        let Some((cap, left)) = caps
            .iter()
            .zip(left)
            .find(|(cap, left)| needed > left + self.held_against(cap))
        else {
            return Ok(Room::Held);
        };
        let whose = if cap.key.is_some() {
            "the key's"
        } else {
            "the"
        };
        let denial = Denial::Spent {
            whose,
            left: usd(left.max(0)),
            needed: usd(needed),
        };
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.insert(cap.key.clone(), account.day.clone()).as_ref() != Some(&account.day) {
            tracing::warn!(
                key = cap.key,
                "calls to upstreams are being skipped: {denial}"
            );
        }
        Err(denial)
    }
}

impl Ledger {
    pub(crate) fn has_budget_for(&self, caller: &Caller) -> bool {
        !self.budget.caps(caller).is_empty()
    }

    /// Waits while other calls hold the room that this one needs. A call that is free needs none.
    ///
    /// One that waits gives up its `slot`, which another key can use.
    pub(crate) async fn reserve(
        &self,
        tier: &str,
        caller: &Caller,
        at_most_usd: f64,
        slot: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<Reservation, Denial> {
        let account = || Account {
            day: today(),
            tier: tier.to_owned(),
            key: caller.name.clone(),
        };
        let needed = nanos(at_most_usd);
        if needed == 0 || !self.has_budget_for(caller) {
            return Ok(Reservation::new(self.clone(), account(), 0));
        }
        let mut settlements = self.budget.reserved_nanos.subscribe();
        loop {
            let (ledger, account, caps) = (self.clone(), account(), self.budget.caps(caller));
            // The job makes the reservation itself, so that it is given back even if nobody waits for it any more.
            let outcome = self.database.submit(move |writer| {
                match ledger
                    .budget
                    .try_to_reserve(writer, &account, &caps, needed)?
                {
                    Room::Reserved => Ok(Some(Reservation::new(ledger, account, needed))),
                    Room::Held => Ok(None),
                }
            });
            match outcome
                .await
                .map_err(|_| Denial::Unrecorded("its thread has stopped".into()))??
            {
                Some(reservation) => return Ok(reservation),
                None => *slot = None,
            }
            settlements.changed().await.ok();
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
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (account, budget, reserved) = (
            std::mem::take(&mut self.account),
            self.ledger.budget.clone(),
            self.nanos,
        );
        let labels = [account.key.clone(), account.tier.clone()];
        if self.is_unpriced {
            *self
                .ledger
                .totals()
                .unpriced_calls
                .entry(labels)
                .or_default() += 1;
        } else {
            *self.ledger.totals().spent_usd.entry(labels).or_default() += self.spent_usd;
        }
        let kept = nanos(self.unknown_usd).min(reserved);
        let booking = Booking {
            calls: self.is_used.into(),
            unpriced_calls: self.is_unpriced.into(),
            spent: nanos(self.spent_usd),
            reserved: kept - reserved,
        };
        drop(self.ledger.database.submit(move |writer| {
            writer.commit(|open| booking.add_to(open, &account)).ok();
            budget
                .reserved_nanos
                .send_modify(|all| *all.entry(account.key).or_default() -= reserved);
        }));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;
    use tokio::sync::Semaphore;

    use super::{Caller, Denial, Ledger};

    #[tokio::test]
    async fn a_call_waits_for_room_and_is_denied_once_there_can_be_none() {
        let (folder, anyone) = (tempfile::tempdir().unwrap(), Caller::default());
        let ledger = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let mut first = ledger.reserve("a", &anyone, 0.7, &mut None).await.unwrap();
        let slots = Arc::new(Semaphore::new(1));
        let mut slot = Arc::clone(&slots).try_acquire_owned().ok();
        let mut second = Box::pin(ledger.reserve("a", &anyone, 0.7, &mut slot));
        assert!(second.as_mut().now_or_never().is_none());
        ledger.record(Vec::new()).await;
        assert!(second.as_mut().now_or_never().is_none());
        assert_eq!(slots.available_permits(), 1);
        first.spent_usd = 0.2;
        drop(first);
        second.await.unwrap().spent_usd = 0.2;
        assert!(matches!(
            ledger.reserve("b", &anyone, 0.7, &mut None).await,
            Err(Denial::Spent { left: 0.6, .. })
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
        let (folder, anyone) = (tempfile::tempdir().unwrap(), Caller::default());
        let [one, other] = [(); 2].map(|()| Ledger::open(folder.path(), Some(1.0)).unwrap());
        let _held = one.reserve("a", &anyone, 0.7, &mut None).await.unwrap();
        assert!(matches!(
            other.reserve("a", &anyone, 0.7, &mut None).await,
            Err(Denial::Spent { .. })
        ));
    }

    #[tokio::test]
    async fn a_call_must_fit_both_its_key_s_budget_and_the_server_s() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(folder.path(), Some(1.0)).unwrap();
        let [ana, ben] = ["ana", "ben"].map(|name| Caller {
            name: name.into(),
            daily_budget_usd: Some(0.6),
            ..Caller::default()
        });
        ledger
            .reserve("a", &ana, 0.5, &mut None)
            .await
            .unwrap()
            .spent_usd = 0.5;
        assert!(matches!(
            ledger.reserve("a", &ana, 0.2, &mut None).await,
            Err(Denial::Spent {
                whose: "the key's",
                ..
            })
        ));
        assert!(matches!(
            ledger.reserve("a", &ben, 0.6, &mut None).await,
            Err(Denial::Spent { whose: "the", .. })
        ));
        assert!(ledger.reserve("a", &ben, 0.5, &mut None).await.is_ok());
    }
}
