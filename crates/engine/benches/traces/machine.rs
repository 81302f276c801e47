//! Runs the real scheduler in the simulated world, and counts what its requests reuse.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use reflexd_engine::{CachedTokens, Listener, Scheduler, Update};
use reflexd_kv_block::Store;
use reflexd_step::{Executor, Request};

use crate::world::{TierSizes, World};

#[derive(Clone, Copy)]
pub(crate) enum Eviction {
    /// The engine's own policy, which is LRU with grace periods.
    WithGrace,
    PlainLru,
}

#[derive(Default)]
struct Totals {
    reused: CachedTokens,
    num_ended: usize,
}

struct Client {
    totals: Arc<Mutex<Totals>>,
    calls_a_tool: bool,
}

impl Listener for Client {
    fn send(&mut self, update: Update) {
        match update {
            Update::Started(cached_tokens) => {
                let mut totals = self.totals.lock().unwrap();
                totals.reused.device += cached_tokens.device;
                totals.reused.host += cached_tokens.host;
                totals.reused.disk += cached_tokens.disk;
            }
            Update::Ended(_) => self.totals.lock().unwrap().num_ended += 1,
            Update::Scored(_) | Update::Generated(_) => {}
        }
    }

    fn is_cancelled(&self) -> bool {
        false
    }

    fn awaits_tool(&self) -> bool {
        self.calls_a_tool
    }
}

pub(crate) struct Machine {
    scheduler: Scheduler,
    world: World,
    totals: Arc<Mutex<Totals>>,
}

impl Machine {
    pub(crate) fn new(sizes: TierSizes, tokens_per_second: u32, eviction: Eviction) -> Self {
        let world = World::new(sizes, tokens_per_second);
        let mut store: Option<Arc<dyn Store>> = None;
        if sizes.host + sizes.disk > 0 {
            store = Some(Arc::new(world.clone()));
        }

        // A grace period lasts some minutes. If the scheduler believes that each step takes days,
        // only the order of use is left.
        let time_scale = match eviction {
            Eviction::WithGrace => 1,
            Eviction::PlainLru => u32::MAX,
        };
        let clock_world = world.clone();
        let clock = Box::new(move || clock_world.state().now * time_scale);

        Self {
            scheduler: Scheduler::new(world.capacity(), store, clock),
            world,
            totals: Arc::default(),
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.world.state().now
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// The tokens that all requests together have reused from each tier.
    pub(crate) fn reused(&self) -> CachedTokens {
        self.totals.lock().unwrap().reused
    }

    pub(crate) fn tokens_written_to_disk(&self) -> usize {
        self.world.state().tokens_written
    }

    /// Returns how many requests have ended since the last call.
    pub(crate) fn take_num_ended(&mut self) -> usize {
        std::mem::take(&mut self.totals.lock().unwrap().num_ended)
    }

    pub(crate) fn submit(&mut self, request: Request, calls_a_tool: bool) {
        let client = Client {
            totals: Arc::clone(&self.totals),
            calls_a_tool,
        };
        self.scheduler.submit(request, Box::new(client));
    }

    /// Runs a step. If that computes nothing, the virtual clock moves on towards `deadline`.
    /// Returns the real time that the step took.
    pub(crate) fn step_or_wait_until(&mut self, deadline: Duration) -> Duration {
        let before = self.now();
        let start = Instant::now();
        self.scheduler
            .step(&mut self.world)
            .expect("this executor never fails");
        let elapsed = start.elapsed();

        let mut state = self.world.state();
        if state.now == before {
            state.now = if self.is_idle() {
                deadline
            } else {
                deadline.min(before + state.page_load_time())
            };
        }
        elapsed
    }
}
