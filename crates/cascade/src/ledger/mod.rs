//! What was decided and what it cost, in SQLite. One thread does all the writing, in the order that it is asked.

mod budget;
mod entry;
mod file;
mod journal;

use std::path::Path;
use std::sync::{Arc, mpsc};

use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

use self::budget::Budget;
pub(crate) use self::budget::{Denial, Reservation};
pub use self::entry::Trajectory;
pub(crate) use self::entry::{Entry, Outcome};
pub use self::file::LedgerError;
pub use self::journal::{Journal, RouteTotal, Spending};

type Job = Box<dyn FnOnce(&mut Writer) + Send>;

/// The default one keeps nothing.
#[derive(Clone, Default)]
pub struct Ledger {
    jobs: Option<mpsc::Sender<Job>>,
    budget: Option<Arc<Budget>>,
}

struct Writer {
    connection: Connection,
    is_failing: bool,
}

impl Writer {
    /// A full disk fails every write, and is logged once.
    fn commit<T>(&mut self, write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>) -> Result<T, String> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate);
        let outcome = transaction.and_then(|open| write(&open).and_then(|value| open.commit().map(|()| value)));
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::error!("the ledger cannot be written, and will miss entries until it can: {error}");
        }
        self.is_failing = outcome.is_err();
        outcome.map_err(|error| error.to_string())
    }
}

impl Ledger {
    pub fn open(folder: &Path, daily_budget_usd: Option<f64>) -> Result<Self, LedgerError> {
        let start = || {
            let mut writer = Writer { connection: file::open_to_write(folder)?, is_failing: false };
            let (jobs, queue) = mpsc::channel::<Job>();
            std::thread::Builder::new()
                .name("ledger".into())
                .spawn(move || queue.into_iter().for_each(|job| job(&mut writer)))?;
            Ok(Self { jobs: Some(jobs), budget: daily_budget_usd.map(Budget::new).map(Arc::new) })
        };
        file::blame(folder, start())
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budget.is_some()
    }

    /// The job is queued at once, and runs whether or not its outcome is awaited.
    fn submit<T: Send + 'static>(&self, job: impl FnOnce(&mut Writer) -> T + Send + 'static) -> oneshot::Receiver<T> {
        let (done, outcome) = oneshot::channel();
        if let Some(jobs) = &self.jobs {
            jobs.send(Box::new(|writer| drop(done.send(job(writer))))).ok();
        }
        outcome
    }

    /// An answer is worth more than its record, so a failure is only logged.
    pub(crate) fn record(&self, entries: Vec<Entry>) -> impl Future<Output = ()> + use<> {
        let write = move |open: &Transaction<'_>| entries.iter().try_for_each(|entry| entry.insert(open).map(drop));
        let written = self.submit(|writer| writer.commit(write));
        async { drop(written.await) }
    }

    pub fn keep(&self, trajectory: Trajectory) {
        drop(self.submit(move |writer| writer.commit(|open| trajectory.insert(open))));
    }
}
