//! The record of what was decided and what it cost, and the daily budgets that rest on it.

mod budget;
mod cache_savings;
mod cascade_savings;
mod comparison;
mod cost;
mod entry;
mod export;
mod forecast;
mod health;
mod outlook;
mod quality;
mod reader;
mod totals;
mod trends;
mod waste;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_database::{Database, Format, StoreError};
use rusqlite::Transaction;

use self::budget::Budget;
pub(crate) use self::budget::{BudgetError, Reservation};
use self::cache_savings::Unwritten;
pub use self::cache_savings::{CacheSaving, KeyCacheSaving};
pub use self::cascade_savings::CascadeSaving;
pub(crate) use self::comparison::Comparison;
pub(crate) use self::cost::Cost;
pub(crate) use self::entry::{Entry, Outcome};
pub(crate) use self::forecast::Forecast;
pub use self::health::{FailedCall, Health};
pub use self::outlook::{Outlook, OutlookSums};
pub use self::quality::Quality;
pub use self::reader::{LedgerReader, RouteTotal, Spending};
pub use self::totals::Totals;
pub use self::trends::{DailyBalance, HeadInterval};
pub use self::waste::{DraftTotals, UnansweredCalls};

const FORMAT: Format = Format {
    file: "ledger.sqlite",
    description: "ledger",
    magic: *b"RFXL",
    schema: include_str!("schema.sql"),
    oldest_version: 2,
    migrations: &[
        include_str!("from_2.sql"),
        include_str!("from_3.sql"),
        include_str!("from_4.sql"),
    ],
};

/// The default ledger has no file, and keeps only the totals in memory.
#[derive(Clone, Default)]
pub struct Ledger {
    pub(crate) database: Database,
    budget: Arc<Budget>,
    totals: Arc<Mutex<Totals>>,
    unwritten: Arc<Unwritten>,
}

impl Ledger {
    pub fn open(folder: &Path, daily_budget_usd: Option<f64>) -> Result<Self, StoreError> {
        Ok(Self {
            database: Database::open(folder, &FORMAT)?,
            budget: Arc::new(Budget::new(daily_budget_usd)),
            totals: Arc::default(),
            unwritten: Arc::default(),
        })
    }

    /// Returns once all that has been recorded is in the file.
    pub async fn close(&self) {
        self.database.close().await;
    }

    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the entries of one request at once. The future ends when they are written. An answer
    /// is worth more than its record, so a failure is only logged.
    pub(crate) fn record(&self, entries: Vec<Entry>) -> impl Future<Output = ()> + use<> {
        for entry in &entries {
            self.totals().add(entry);
        }

        let insert_all = move |transaction: &Transaction<'_>| {
            for entry in &entries {
                entry.insert(transaction)?;
            }
            cascade_savings::add_request(&entries, transaction)
        };
        let written = self.database.submit(|writer| writer.commit(insert_all));
        async {
            written.await.ok();
        }
    }
}
