//! The loop that runs steps on one thread, and the handle through which other threads reach it.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use reflexd_kv_block::Store;
use reflexd_step::{Capacity, Executor, Request, StepError};

use crate::listener::Listener;
use crate::scheduler::Scheduler;
use crate::speculation::DraftCounts;
use crate::stats::{SchedulerStats, StatsHandle};
use crate::submission::Submission;

/// How often a scheduler with nothing to compute polls its restores.
const RESTORE_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// Submits requests from any thread.
#[derive(Clone)]
pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    page_tokens: usize,
    store: Option<Arc<dyn Store>>,
    /// This is present if speculation is on.
    drafts: Option<Arc<DraftCounts>>,
    stats_handle: StatsHandle,
}

/// The requests that have been submitted and that the scheduler has not yet seen.
pub struct Inbox {
    submissions: mpsc::Receiver<Submission>,
    store: Option<Arc<dyn Store>>,
    drafts: Option<Arc<DraftCounts>>,
    stats_handle: StatsHandle,
}

/// Makes the two ends of an engine. Nothing runs until a thread calls [`Inbox::serve`].
pub fn channel(
    capacity: Capacity,
    store: Option<Arc<dyn Store>>,
    speculates: bool,
) -> (Engine, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let drafts = speculates.then(Arc::default);
    let stats_handle = StatsHandle::default();
    stats_handle.set(SchedulerStats {
        pages: capacity.pages,
        ..SchedulerStats::default()
    });

    let inbox = Inbox {
        submissions: receiver,
        store: store.clone(),
        drafts: drafts.clone(),
        stats_handle: stats_handle.clone(),
    };
    let engine = Engine {
        submissions: sender,
        page_tokens: capacity.page_tokens,
        store,
        drafts,
        stats_handle,
    };
    (engine, inbox)
}

impl Engine {
    /// Hashes the prompt and queues the request, which may wait for a disk. If the engine has
    /// stopped, the listener is dropped without an update.
    pub fn submit(&self, request: Request, listener: Box<dyn Listener>) {
        let store = self.store.as_deref();
        let speculates = self.drafts.is_some();
        let submission = Submission::new(request, listener, self.page_tokens, store, speculates);
        self.submissions.send(submission).ok();
    }

    pub fn stats_handle(&self) -> StatsHandle {
        self.stats_handle.clone()
    }

    /// The counts stay at zero if speculation is off.
    pub fn draft_counts(&self) -> Arc<DraftCounts> {
        self.drafts.clone().unwrap_or_default()
    }
}

impl Inbox {
    /// Serves requests on this thread until every [`Engine`] is dropped. It sleeps when there are
    /// none.
    ///
    /// A step that fails ends it too, since a GPU that has faulted fails every later step.
    pub fn serve(self, executor: &mut dyn Executor) -> Result<(), StepError> {
        let start = Instant::now();
        let clock = Box::new(move || start.elapsed());
        let mut scheduler = Scheduler::new(executor.capacity(), self.store.clone(), clock);
        if let Some(counts) = self.drafts {
            scheduler.speculate(counts);
        }

        while let Ok(submission) = self.submissions.recv() {
            scheduler.add(submission);
            while !scheduler.is_idle() {
                for submission in self.submissions.try_iter() {
                    scheduler.add(submission);
                }
                scheduler.step(executor)?;
                self.stats_handle.set(scheduler.stats());
                if scheduler.is_only_restoring() {
                    std::thread::sleep(RESTORE_POLL_INTERVAL);
                }
            }
        }

        if let Some(store) = &self.store {
            store.flush();
        }
        Ok(())
    }
}
