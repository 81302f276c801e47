//! Where a model's requests are computed: by an engine that is always there, or by one that is
//! loaded when it is needed.

use std::sync::Arc;

use reflexd_engine::{Ending, Engine, Listener, Update};
use reflexd_step::{Request, StepError};

use crate::counters::Counters;
use crate::updates::{Forwarder, Purpose};

pub trait Runner: Send + Sync {
    /// Starts the job now or later. This must not wait for a model to load.
    fn run(&self, job: Job);

    /// There are none while the model is not loaded, and they start anew with each load.
    fn counters(&self) -> Option<Counters>;
}

/// The engine ends once this is dropped and its requests are done.
pub struct RunningEngine {
    /// These hold the cache's tiers. They are dropped first, so all is free when the engine ends.
    pub counters: Counters,
    pub engine: Engine,
}

/// A request on its way to an engine.
pub struct Job {
    pub(crate) request: Request,
    pub(crate) forwarder: Forwarder,
    pub(crate) purpose: Purpose,
}

impl Job {
    pub fn is_cancelled(&self) -> bool {
        self.forwarder.is_cancelled()
    }

    /// Keeps `lease` until the engine is done with the request.
    pub fn hold(&mut self, lease: impl Send + 'static) {
        self.forwarder.lease = Some(Box::new(lease));
    }

    /// The client will read `cause`.
    pub fn fail(mut self, cause: &str) {
        let ending = Ending::Failed(StepError(cause.to_owned()));
        self.forwarder.send(Update::Ended(ending));
    }
}

impl Runner for RunningEngine {
    fn run(&self, mut job: Job) {
        if job.purpose == Purpose::Reply {
            job.forwarder.generated = Some(Arc::clone(&self.counters.generated));
        }
        self.engine.submit(job.request, Box::new(job.forwarder));
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.counters.clone())
    }
}
