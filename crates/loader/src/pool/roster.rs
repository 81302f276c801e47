//! Which models are loaded and in use, and the requests that wait for the others.
//!
//! A job or a lease is never started or dropped under the lock, since that may take the lock again.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reflexd_generate::{Counters, Job, Runner, RunningEngine};
use reflexd_step::StepError;
use tokio::sync::oneshot;

/// A client that leaves tells nobody, so a wait for room looks for that this often.
const CANCELLATION_POLL: Duration = Duration::from_millis(200);

pub(super) struct Roster {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    seats: Vec<Seat>,
    /// The models that have waiting jobs, by the age of their first.
    wanted: VecDeque<usize>,
    /// The pool closes when the last of these is dropped.
    runners: usize,
}

struct Seat {
    engine: Option<Arc<RunningEngine>>,
    /// Its memory is not free yet, although it may have no `engine` any more.
    is_resident: bool,
    /// New jobs wait, or a model in steady use would never make room.
    is_draining: bool,
    leases: usize,
    last_used: Instant,
    waiting: Vec<Job>,
    /// This takes the failure of its engine to the server.
    stop: Option<oneshot::Sender<StepError>>,
}

/// Keeps a model loaded.
struct Lease {
    roster: Arc<Roster>,
    model: usize,
}

pub(super) struct PooledRunner {
    roster: Arc<Roster>,
    model: usize,
}

impl Roster {
    pub(super) fn new(stops: Vec<oneshot::Sender<StepError>>) -> Arc<Self> {
        let seat = |stop| Seat {
            engine: None,
            is_resident: false,
            is_draining: false,
            leases: 0,
            last_used: Instant::now(),
            waiting: Vec::new(),
            stop: Some(stop),
        };
        let state = State {
            seats: stops.into_iter().map(seat).collect(),
            wanted: VecDeque::new(),
            runners: 0,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    pub(super) fn runner(self: &Arc<Self>, model: usize) -> PooledRunner {
        self.lock().runners += 1;
        PooledRunner {
            roster: Arc::clone(self),
            model,
        }
    }

    /// Waits until a model is wanted. Returns `None` once the pool has closed.
    pub(super) fn next_wanted(&self) -> Option<usize> {
        let mut state = self.wait_while(|state| state.runners > 0 && state.wanted.is_empty());
        state.wanted.pop_front()
    }

    pub(super) fn is_awaited(&self, model: usize) -> bool {
        let state = self.lock();
        let mut waiting = state.seats[model].waiting.iter();
        waiting.any(|job| !job.is_cancelled())
    }

    pub(super) fn wanted(&self) -> Vec<usize> {
        self.lock().wanted.iter().copied().collect()
    }

    /// The idle ones come first, and among equals the one that was used longest ago.
    pub(super) fn loaded(&self) -> Vec<usize> {
        let state = self.lock();
        let mut models: Vec<usize> = (0..state.seats.len()).collect();
        models.retain(|&model| state.seats[model].engine.is_some());
        models.sort_by_key(|&model| {
            let seat = &state.seats[model];
            (seat.leases > 0, !seat.is_draining, seat.last_used)
        });
        models
    }

    /// Just these models take no new jobs. Each other one that is loaded starts all that wait.
    pub(super) fn drain_only(self: &Arc<Self>, models: &[usize]) {
        let mut ready = Vec::new();
        let mut state = self.lock();
        for (model, seat) in state.seats.iter_mut().enumerate() {
            seat.is_draining = models.contains(&model);
            let Some(engine) = seat.engine.clone().filter(|_| !seat.is_draining) else {
                continue;
            };
            for mut job in std::mem::take(&mut seat.waiting) {
                job.hold(self.lease(model, seat));
                ready.push((Arc::clone(&engine), job));
            }
        }
        drop(state);
        for (engine, job) in ready {
            engine.run(job);
        }
    }

    /// Whether all these models are idle. If not, this returns at the next change, or soon.
    pub(super) fn await_idle(&self, models: &[usize]) -> bool {
        let state = self.lock();
        if models.iter().all(|&model| state.seats[model].leases == 0) {
            return true;
        }
        drop(self.changed.wait_timeout(state, CANCELLATION_POLL));
        false
    }

    /// Returns once the model has written its cache and freed its memory.
    pub(super) fn unload(&self, model: usize) {
        let engine = self.lock().seats[model].engine.take();
        drop(engine);
        drop(self.wait_while(|state| state.seats[model].is_resident));
    }

    pub(super) fn seat(&self, model: usize, engine: RunningEngine) {
        let seat = &mut self.lock().seats[model];
        seat.engine = Some(Arc::new(engine));
        seat.is_resident = true;
    }

    /// Call this when an engine's thread has ended. Unless it was unloaded, that stops the server.
    pub(super) fn vacate(&self, model: usize, failure: Option<StepError>) {
        let mut state = self.lock();
        let seat = &mut state.seats[model];
        seat.is_resident = false;
        let crash = seat.engine.as_ref().map(|_| StepError("it crashed".into()));
        if let Some(failure) = failure.or(crash)
            && let Some(stop) = seat.stop.take()
        {
            stop.send(failure).ok();
        }
        self.changed.notify_all();
    }

    pub(super) fn fail_waiting(&self, model: usize, cause: &str) {
        let waiting = std::mem::take(&mut self.lock().seats[model].waiting);
        for job in waiting {
            job.fail(cause);
        }
    }

    /// Tells the server that no engine is left.
    pub(super) fn close(&self) {
        for seat in &mut self.lock().seats {
            seat.stop = None;
        }
    }

    fn lease(self: &Arc<Self>, model: usize, seat: &mut Seat) -> Lease {
        seat.leases += 1;
        seat.last_used = Instant::now();
        Lease {
            roster: Arc::clone(self),
            model,
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, holds: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(self.lock(), holds);
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Runner for PooledRunner {
    fn run(&self, mut job: Job) {
        let mut state = self.roster.lock();
        let seat = &mut state.seats[self.model];
        if let Some(engine) = seat.engine.clone()
            && !seat.is_draining
        {
            job.hold(self.roster.lease(self.model, seat));
            drop(state);
            return engine.run(job);
        }

        // A waiting job holds no lease. One that was given up must not pile up during a long wait.
        seat.waiting.retain(|job| !job.is_cancelled());
        seat.waiting.push(job);
        if !state.wanted.contains(&self.model) {
            state.wanted.push_back(self.model);
        }
        self.roster.changed.notify_all();
    }

    fn counters(&self) -> Option<Counters> {
        let state = self.roster.lock();
        state.seats[self.model].engine.as_ref()?.counters()
    }
}

impl Drop for PooledRunner {
    fn drop(&mut self) {
        self.roster.lock().runners -= 1;
        self.roster.changed.notify_all();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let seat = &mut self.roster.lock().seats[self.model];
        seat.leases -= 1;
        seat.last_used = Instant::now();
        self.roster.changed.notify_all();
    }
}
