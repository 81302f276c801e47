//! The loop that runs steps on one thread, and the handle through which other threads reach it.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use reflexd_step::{Capacity, Executor, Request, StepError};

use crate::sequence::Submission;
use crate::{DraftCounts, Gauge, Listener, Occupancy, Scheduler, Store};

/// How often a scheduler with nothing to compute looks at its restores.
const RESTORE_POLL: Duration = Duration::from_micros(500);

/// Submits requests from any thread.
#[derive(Clone)]
pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    page_tokens: usize,
    store: Option<Arc<dyn Store>>,
    drafts: Option<Arc<DraftCounts>>,
    gauge: Gauge,
}

/// The requests submitted and not yet seen by the scheduler.
pub struct Inbox {
    submissions: mpsc::Receiver<Submission>,
    store: Option<Arc<dyn Store>>,
    drafts: Option<Arc<DraftCounts>>,
    gauge: Gauge,
}

pub fn channel(
    capacity: Capacity,
    store: Option<Arc<dyn Store>>,
    speculates: bool,
) -> (Engine, Inbox) {
    let ((sender, submissions), drafts) = (mpsc::channel(), speculates.then(Arc::default));
    let gauge = Gauge::default();
    gauge.set(Occupancy {
        pages: capacity.pages,
        ..Occupancy::default()
    });
    let inbox = Inbox {
        submissions,
        store: store.clone(),
        drafts: drafts.clone(),
        gauge: gauge.clone(),
    };
    (
        Engine {
            submissions: sender,
            page_tokens: capacity.page_tokens,
            store,
            drafts,
            gauge,
        },
        inbox,
    )
}

impl Engine {
    /// This may wait for a disk. If the engine has stopped, the listener is dropped without an update.
    pub fn submit(&self, request: Request, listener: Box<dyn Listener>) {
        let (store, speculates) = (self.store.as_deref(), self.drafts.is_some());
        self.submissions
            .send(Submission::new(
                request,
                listener,
                self.page_tokens,
                store,
                speculates,
            ))
            .ok();
    }

    pub fn gauge(&self) -> Gauge {
        self.gauge.clone()
    }

    /// They stay at zero without speculation.
    pub fn drafts(&self) -> Arc<DraftCounts> {
        self.drafts.clone().unwrap_or_default()
    }
}

impl Inbox {
    /// Serves requests on this thread, sleeping when there are none, until every [`Engine`] is dropped.
    ///
    /// A step that fails ends it too, since a GPU that has faulted fails every later one.
    pub fn serve(self, executor: &mut dyn Executor) -> Result<(), StepError> {
        let start = Instant::now();
        let mut scheduler = Scheduler::new(
            executor.capacity(),
            self.store.clone(),
            Box::new(move || start.elapsed()),
        );
        self.drafts
            .into_iter()
            .for_each(|counts| scheduler.speculate(counts));
        while let Ok(submission) = self.submissions.recv() {
            scheduler.accept(submission);
            while !scheduler.is_idle() {
                self.submissions
                    .try_iter()
                    .for_each(|submission| scheduler.accept(submission));
                scheduler.step(executor)?;
                self.gauge.set(scheduler.occupancy());
                if scheduler.is_only_restoring() {
                    std::thread::sleep(RESTORE_POLL);
                }
            }
        }
        self.store.inspect(|store| store.flush());
        Ok(())
    }
}
