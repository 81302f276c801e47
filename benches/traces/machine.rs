//! A device and tiers that hold no bytes, and only take time. The tiers evict by the real catalog.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use reflexd_engine::{
    Block, Catalog, Key, Listener, Load, Loans, Pool, Resident, Scheduler, Slot, Store, Tier,
    Update,
};
use reflexd_step::{
    Capacity, Executor, Pick, Request, SidePool, StepError, StepOutput, StepPlan, Token,
};

const PAGE_TOKENS: usize = 32;
const STEP_TOKENS: usize = 2048;

const RESTORING_IS_FASTER: u32 = 10;

/// In tokens.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) device: usize,
    pub(crate) host: usize,
    pub(crate) disk: usize,
}

struct State {
    room: Room,
    token_time: Duration,
    now: Duration,
    ticks: u64,
    labels: HashMap<Slot, Block>,
    host: Catalog<()>,
    disk: Catalog<()>,
    loans: Loans,
    written: usize,
    /// Loads take turns.
    loads_end: Duration,
    reused: [usize; 3],
    ended: usize,
}

#[derive(Clone)]
struct World(Arc<Mutex<State>>);

impl World {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl State {
    fn page_load_time(&self) -> Duration {
        self.token_time * PAGE_TOKENS as u32 / RESTORING_IS_FASTER
    }

    fn write(&mut self, block: Block) {
        let now = self.now.as_micros() as u64;
        self.disk.insert(block, (), block.tokens.into(), now);
        self.written += PAGE_TOKENS;
        while self.disk.bytes() > self.room.disk as u64
            && let Some((used, oldest)) = self.disk.oldest()
        {
            let lent = (Duration::from_micros(now - used) < Loans::RECENT)
                .then(|| self.loans.lend(&self.host));
            self.disk.remove(&lent.flatten().unwrap_or(oldest));
        }
    }

    fn vacate(&mut self, slot: Slot) {
        let Some(block) = self.labels.remove(&slot) else {
            return;
        };
        self.ticks += 1;
        self.host.insert(block, (), block.tokens.into(), self.ticks);
        while self.host.bytes() > self.room.host as u64
            && let Some((evicted, ())) = self.host.evict()
        {
            if self.loans.settle(&evicted) {
                self.write(evicted);
            }
        }
    }
}

impl Store for World {
    fn identity(&self) -> Key {
        Key::default()
    }

    fn find(&self, block: &Block) -> Option<Tier> {
        let state = self.state();
        state
            .host
            .get(block)
            .map(|()| Tier::Host)
            .or(state.disk.get(block).map(|()| Tier::Disk))
    }

    fn states_after(&self, _parent: Key) -> Vec<Block> {
        Vec::new()
    }

    fn cost(&self, _tier: Tier, _pool: Pool) -> Duration {
        self.state().page_load_time()
    }

    fn offer(&self, residents: Vec<Resident>) {
        let mut state = self.state();
        let now = state.now.as_micros() as u64;
        for resident @ Resident { block, .. } in residents {
            state.labels.entry(resident.slot()).or_insert(block);
            if state.room.disk > 0
                && state.disk.touch(&block, now).is_none()
                && !state.disk.is_orphan(&block)
            {
                state.write(block);
            }
        }
    }

    fn anticipate(&self, _slots: Vec<Slot>) {}

    fn vacate(&self, slots: &[Slot]) {
        let mut state = self.state();
        slots.iter().for_each(|&slot| state.vacate(slot));
    }

    fn load(&self, targets: Vec<Resident>) -> Box<dyn Load> {
        let mut state = self.state();
        for target in &targets {
            state.host.touch(&target.block, 0);
            state.loans.settle(&target.block);
            state.vacate(target.slot());
        }
        state.loads_end =
            state.loads_end.max(state.now) + state.page_load_time() * targets.len() as u32;
        Box::new(Loading {
            world: self.clone(),
            end: state.loads_end,
            blocks: targets.len(),
        })
    }

    fn flush(&self) {}

    fn abandon(&self) {}
}

struct Loading {
    world: World,
    end: Duration,
    blocks: usize,
}

impl Load for Loading {
    fn cancel(&mut self) {}

    fn outcome(&mut self) -> Option<usize> {
        (self.world.state().now >= self.end).then_some(self.blocks)
    }
}

impl Executor for World {
    fn capacity(&self) -> Capacity {
        let pages = self.state().room.device / PAGE_TOKENS;
        Capacity {
            pages,
            page_tokens: PAGE_TOKENS,
            step_tokens: STEP_TOKENS,
            side: SidePool::None,
        }
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        let token_time = self.state().token_time;
        self.state().now += token_time
            * plan
                .spans
                .iter()
                .map(|span| span.positions.len() as u32)
                .sum();
        let picks = plan
            .spans
            .iter()
            .flat_map(|span| span.picks.clone())
            .map(|_| {
                Ok(Pick {
                    token: Token(0),
                    logprobs: None,
                })
            });
        Ok(StepOutput {
            picks: picks.collect(),
            spans: vec![Ok(()); plan.spans.len()],
        })
    }
}

struct Client {
    world: World,
    calls_a_tool: bool,
}

impl Listener for Client {
    fn send(&mut self, update: Update) {
        match update {
            Update::Started(reuse) => {
                let totals = &mut self.world.state().reused;
                totals
                    .iter_mut()
                    .zip([reuse.device, reuse.host, reuse.disk])
                    .for_each(|(total, own)| *total += own);
            }
            Update::Ended(_) => self.world.state().ended += 1,
            Update::Scored(_) | Update::Generated(_) => {}
        }
    }

    fn is_gone(&self) -> bool {
        false
    }

    fn awaits_tool(&self) -> bool {
        self.calls_a_tool
    }
}

pub(crate) struct Machine {
    scheduler: Scheduler,
    world: World,
}

impl Machine {
    pub(crate) fn new(room: Room, tokens_a_second: u32, is_lru: bool) -> Self {
        let (host, disk) = (Catalog::flat(), Catalog::rooted());
        let (now, ticks, labels, loans, written, loads_end, reused, ended) = Default::default();
        let token_time = Duration::from_secs(1) / tokens_a_second;
        let world = World(Arc::new(Mutex::new(State {
            room,
            token_time,
            now,
            ticks,
            labels,
            host,
            disk,
            loans,
            written,
            loads_end,
            reused,
            ended,
        })));
        let (store, own) = (
            (room.host + room.disk > 0).then(|| Arc::new(world.clone()) as Arc<dyn Store>),
            world.clone(),
        );
        // The policy prefers a page for some minutes. When a step takes days, only the order of use is left.
        let clock = move || own.state().now * if is_lru { u32::MAX } else { 1 };
        Self {
            scheduler: Scheduler::new(world.capacity(), store, Box::new(clock)),
            world,
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.world.state().now
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// The tokens reused from each tier, and then those written to the disk.
    pub(crate) fn totals(&self) -> [usize; 4] {
        let State {
            reused: [device, host, disk],
            written,
            ..
        } = *self.world.state();
        [device, host, disk, written]
    }

    /// How many requests have ended since the last call.
    pub(crate) fn take_ended(&mut self) -> usize {
        std::mem::take(&mut self.world.state().ended)
    }

    pub(crate) fn submit(&mut self, request: Request, calls_a_tool: bool) {
        self.scheduler.submit(
            request,
            Box::new(Client {
                world: self.world.clone(),
                calls_a_tool,
            }),
        );
    }

    /// Returns the real time that the step took.
    pub(crate) fn step_or_wait_until(&mut self, time: Duration) -> Duration {
        let (before, start) = (self.now(), Instant::now());
        self.scheduler
            .step(&mut self.world)
            .expect("this executor never fails");
        let elapsed = start.elapsed();
        if self.now() == before {
            let mut state = self.world.state();
            state.now = if self.is_idle() {
                time
            } else {
                time.min(before + state.page_load_time())
            };
        }
        elapsed
    }
}
