//! What was decided and what it cost.

mod budget;
mod entry;
mod journal;

use std::path::Path;
use std::sync::Arc;

use rusqlite::Transaction;

use self::budget::Budget;
pub(crate) use self::budget::{Denial, Reservation};
pub use self::entry::Trajectory;
pub(crate) use self::entry::{Entry, Outcome};
pub use self::journal::{Journal, RouteTotal, Spending};
use crate::database::{Database, Format, StoreError};

const FORMAT: Format = Format {
    file: "ledger.sqlite",
    content: "ledger",
    magic: *b"RFXL",
    version: 1,
    schema: include_str!("schema.sql"),
};

/// The default one keeps nothing.
#[derive(Clone, Default)]
pub struct Ledger {
    database: Database,
    budget: Option<Arc<Budget>>,
}

impl Ledger {
    pub fn open(folder: &Path, daily_budget_usd: Option<f64>) -> Result<Self, StoreError> {
        Ok(Self { database: Database::open(folder, &FORMAT)?, budget: daily_budget_usd.map(Budget::new).map(Arc::new) })
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budget.is_some()
    }

    /// An answer is worth more than its record, so a failure is only logged.
    pub(crate) fn record(&self, entries: Vec<Entry>) -> impl Future<Output = ()> + use<> {
        let write = move |open: &Transaction<'_>| entries.iter().try_for_each(|entry| entry.insert(open).map(drop));
        let written = self.database.submit(|writer| writer.commit(write));
        async { drop(written.await) }
    }

    pub fn keep(&self, trajectory: Trajectory) {
        drop(self.database.submit(move |writer| writer.commit(|open| trajectory.insert(open))));
    }
}
