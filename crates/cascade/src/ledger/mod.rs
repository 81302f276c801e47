//! What was decided and what it cost.

mod budget;
mod entry;
mod journal;
mod totals;
mod trends;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rusqlite::Transaction;

use self::budget::Budget;
pub(crate) use self::budget::{Denial, Reservation};
pub use self::entry::Trajectory;
pub(crate) use self::entry::{Entry, Outcome};
pub use self::journal::{Journal, RouteTotal, Spending};
pub use self::totals::Totals;
pub use self::trends::{Balance, Stretch};
use crate::database::{Database, Format, StoreError};

const FORMAT: Format = Format {
    file: "ledger.sqlite",
    content: "ledger",
    magic: *b"RFXL",
    schema: include_str!("schema.sql"),
    oldest_version: 2,
    migrations: &[include_str!("from_2.sql")],
};

/// The default one keeps nothing.
#[derive(Clone, Default)]
pub struct Ledger {
    pub(crate) database: Database,
    budget: Arc<Budget>,
    totals: Arc<Mutex<Totals>>,
}

impl Ledger {
    pub fn open(folder: &Path, daily_budget_usd: Option<f64>) -> Result<Self, StoreError> {
        let (database, budget) = (
            Database::open(folder, &FORMAT)?,
            Budget::new(daily_budget_usd).into(),
        );
        Ok(Self {
            database,
            budget,
            totals: Arc::default(),
        })
    }

    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An answer is worth more than its record, so a failure is only logged.
    pub(crate) fn record(&self, entries: Vec<Entry>) -> impl Future<Output = ()> + use<> {
        entries.iter().for_each(|entry| self.totals().add(entry));
        let write =
            move |open: &Transaction<'_>| entries.iter().try_for_each(|entry| entry.insert(open));
        let written = self.database.submit(|writer| writer.commit(write));
        async { drop(written.await) }
    }

    pub fn keep(&self, trajectory: Trajectory) {
        drop(
            self.database
                .submit(move |writer| writer.commit(|open| trajectory.insert(open))),
        );
    }
}
