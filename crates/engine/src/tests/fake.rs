//! A model without tensors, and a rig that drives the scheduler with it.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use reflexd_step::{
    Capacity, Executor, PageCopy, PageId, Pick, Request, SidePool, Span, StepError, StepOutput,
    StepPlan, Token,
};

use super::client::Client;
use super::fake_store::{FakeStore, Memory};
use crate::{DraftCounts, Ending, Scheduler, Store};

/// Small, so that sequences often agree by chance.
pub(super) const VOCABULARY: u32 = 5;

/// With this seed most tokens follow from their position, so that drafts are often right.
pub(super) const REPETITIVE: u64 = 3;

fn mix(state: u64, value: u64) -> u64 {
    (state ^ value)
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

fn draw(slots: impl Iterator<Item = u64>, seed: u64) -> Token {
    let (len, hash) = slots.fold((0, seed), |(len, hash), slot| (len + 1, mix(hash, slot)));
    let is_regular = seed == REPETITIVE && !(hash >> 32).is_multiple_of(12);
    Token((if is_regular { len } else { hash } % u64::from(VOCABULARY)) as u32)
}

/// The hash of each prefix of `tokens`, which is what the slots of their pages must hold.
fn running_hashes(tokens: &[Token]) -> impl Iterator<Item = u64> {
    tokens.iter().scan(0, |hash, token| {
        *hash = mix(*hash, token.0.into());
        Some(*hash)
    })
}

/// The reply that a request must get, worked out with no pages or scheduler.
pub(super) fn expected_reply(request: &Request, max_len: usize) -> (Vec<Token>, Ending) {
    let mut tokens = request.prompt.clone();
    let mut ending = Ending::Length;
    while ending == Ending::Length
        && tokens.len() < max_len.min(request.prompt.len() + request.max_tokens)
    {
        let token = draw(running_hashes(&tokens), request.sampling.seed);
        tokens.push(token);
        if request.end_tokens.contains(&token) {
            ending = Ending::EndToken;
        }
    }
    (tokens.split_off(request.prompt.len()), ending)
}

/// Stores a running hash in each slot, and draws by reading all of them back through the page table.
pub(super) struct FakeModel {
    capacity: Capacity,
    slots: Vec<u64>,
    /// The same for the positions of a side pool's pages, or the last such hash for each of its states.
    side: Vec<u64>,
    store: Option<Arc<FakeStore>>,
    /// A token takes a millisecond, and a step `overhead` more.
    clock: Arc<Mutex<Duration>>,
    pub(super) overhead: Duration,
    pub(super) steps: usize,
    pub(super) computed: usize,
    pub(super) copies: usize,
    /// The tokens that were computed without having been announced by the step before.
    pub(super) surprises: usize,
    announced: Vec<Token>,
    pub(super) fail_next_step: bool,
    /// Requests with this seed get an error in place of each pick.
    pub(super) poisoned_seed: Option<u64>,
    /// A span with this token fails, and leaves rubbish in its slots.
    pub(super) unreadable_token: Option<Token>,
}

impl FakeModel {
    fn with_store(&mut self, act: impl FnOnce(&FakeStore, &mut Memory<'_>)) {
        let mut memory = Memory {
            main: &mut self.slots,
            side: &mut self.side,
            page_tokens: self.capacity.page_tokens,
        };
        self.store.as_ref().inspect(|store| act(store, &mut memory));
    }

    /// Panics unless the side pool has what the span needs, and then takes it through the span.
    fn run_beside(&mut self, span: &Span<'_>, plan: &StepPlan<'_>, fails: bool) {
        let hashes: Vec<u64> = running_hashes(span.tokens).collect();
        let written = |position: usize| if fails { 0xdead } else { hashes[position] };
        let Range { start, end } = span.positions;
        match self.capacity.side {
            SidePool::None => {}
            SidePool::Window { tokens, .. } => {
                let slot =
                    |position| slot_in(span.window_pages, self.capacity.page_tokens, position);
                span.positions
                    .clone()
                    .for_each(|position| self.side[slot(position)] = written(position));
                let mut seen = (start + 1).saturating_sub(tokens)..start;
                assert!(
                    seen.all(|position| self.side[slot(position)] == hashes[position]),
                    "a window is stale"
                );
            }
            SidePool::States { .. } => {
                let state = span.state.unwrap();
                let before = start.checked_sub(1).map(|last| hashes[last]);
                assert_eq!(
                    state.from.map(|slot| self.side[slot as usize]),
                    before,
                    "a state is another prefix's"
                );
                let moves = plan.spans.iter().map(|other| other.state.unwrap());
                assert_eq!(
                    moves
                        .filter(|other| other.to == state.to || other.from == Some(state.to))
                        .count(),
                    1
                );
                self.side[state.to as usize] = written(end - 1);
            }
        }
    }
}

fn slot_in(pages: &[PageId], page_tokens: usize, position: usize) -> usize {
    pages[position / page_tokens].index() * page_tokens + position % page_tokens
}

fn copy_pages(slots: &mut [u64], size: usize, copies: &[PageCopy]) {
    for copy in copies {
        slots.copy_within(
            copy.from.index() * size..(copy.from.index() + 1) * size,
            copy.to.index() * size,
        );
    }
}

impl Executor for FakeModel {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        if std::mem::take(&mut self.fail_next_step) {
            self.slots.fill(0xdead);
            self.side.fill(0xdead);
            return Err(StepError("the device is on fire".into()));
        }
        self.with_store(|store, memory| store.contents().catch_up(memory));
        let size = self.capacity.page_tokens;
        copy_pages(&mut self.slots, size, plan.copies);
        copy_pages(&mut self.side, size, plan.window_copies);
        self.steps += 1;
        self.copies += plan.copies.len();

        let mut written = Vec::new();
        let (mut picks, mut spans) = (Vec::new(), Vec::new());
        for span in &plan.spans {
            let slot = |position| slot_in(span.pages, size, position);
            for position in span.positions.clone() {
                assert!(
                    !written.contains(&slot(position)),
                    "two spans write one slot"
                );
                written.push(slot(position));
                let before = position
                    .checked_sub(1)
                    .map_or(0, |before| self.slots[slot(before)]);
                self.slots[slot(position)] = mix(before, span.tokens[position].0.into());
            }
            let read = |end: usize| (0..end).map(|position| self.slots[slot(position)]);
            let end = span.positions.end;
            assert!(
                read(end).eq(running_hashes(&span.tokens[..end])),
                "a page holds another sequence"
            );
            for position in span.picks.clone() {
                assert!(span.positions.contains(&position));
                let known = span.tokens[..span.known].get(position + 1).copied();
                let token = known.unwrap_or_else(|| draw(read(position + 1), span.sampling.seed));
                picks.push(match self.poisoned_seed == Some(span.sampling.seed) {
                    true => Err(StepError("not a number".into())),
                    false => Ok(Pick {
                        token,
                        logprobs: None,
                    }),
                });
            }
            let fails = span
                .positions
                .clone()
                .any(|position| Some(span.tokens[position]) == self.unreadable_token);
            self.run_beside(span, plan, fails);
            if fails {
                span.positions
                    .clone()
                    .for_each(|position| self.slots[slot(position)] = 0xdead);
                spans.push(Err(StepError("a row is missing".into())));
            } else {
                spans.push(Ok(()));
            }
        }
        assert!((1..=self.capacity.step_tokens).contains(&written.len()));
        self.computed += written.len();
        *self.clock.lock().unwrap() += self.overhead + Duration::from_millis(written.len() as u64);
        let computed = plan
            .spans
            .iter()
            .flat_map(|span| &span.tokens[span.positions.clone()]);
        self.surprises += computed
            .filter(|token| !self.announced.contains(token))
            .count();
        self.announced = plan.upcoming.concat();
        let drawing = plan.spans.iter().filter(|span| span.draws_next).count();
        assert!(self.announced.len() + drawing <= self.capacity.step_tokens);
        Ok(StepOutput { picks, spans })
    }
}

pub(super) struct Rig {
    pub(super) scheduler: Scheduler,
    pub(super) model: FakeModel,
}

impl Rig {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self::start(capacity, None)
    }

    pub(super) fn with_tiers(capacity: Capacity) -> Self {
        Self::start(capacity, Some(Arc::default()))
    }

    fn start(capacity: Capacity, store: Option<Arc<FakeStore>>) -> Self {
        let slots = vec![0xdead; capacity.tokens()];
        let side_len = match capacity.side {
            SidePool::None => 0,
            SidePool::Window { pages, .. } => pages * capacity.page_tokens,
            SidePool::States { slots } => slots,
        };
        let model = FakeModel {
            capacity,
            slots,
            side: vec![0xdead; side_len],
            store: store.clone(),
            clock: Arc::default(),
            overhead: Duration::ZERO,
            steps: 0,
            computed: 0,
            copies: 0,
            surprises: 0,
            announced: Vec::new(),
            fail_next_step: false,
            poisoned_seed: None,
            unreadable_token: None,
        };
        let (clock, store) = (
            Arc::clone(&model.clock),
            store.map(|store| store as Arc<dyn Store>),
        );
        Self {
            scheduler: Scheduler::new(capacity, store, Box::new(move || *clock.lock().unwrap())),
            model,
        }
    }

    /// On a machine where drafts are cheap.
    pub(super) fn speculate(&mut self) -> Arc<DraftCounts> {
        let counts = Arc::default();
        self.model.overhead = Duration::from_millis(30);
        self.scheduler.speculate(Arc::clone(&counts));
        counts
    }

    pub(super) fn store(&self) -> &FakeStore {
        self.model.store.as_ref().unwrap()
    }

    /// Only the tiers are left. It must be idle.
    pub(super) fn restart(&mut self) {
        self.model
            .with_store(|store, memory| store.contents().outlive(memory));
        *self = Self::start(self.model.capacity, self.model.store.take());
    }

    pub(super) fn wait(&mut self, time: Duration) {
        *self.model.clock.lock().unwrap() += time;
    }

    /// Ends the oldest restore, if there is one. Its block at `damaged` fails.
    pub(super) fn deliver(&mut self, damaged: usize) {
        self.model
            .with_store(|store, memory| store.contents().deliver(memory, damaged));
    }

    pub(super) fn submit(&mut self, request: &Request) -> Client {
        let client = Client::default();
        self.scheduler
            .submit(request.clone(), Box::new(client.clone()));
        client
    }

    pub(super) fn step(&mut self) {
        let is_doomed = self.model.fail_next_step;
        let outcome = self.scheduler.step(&mut self.model);
        assert_eq!(outcome.is_err(), is_doomed && !self.model.fail_next_step);
        self.scheduler.assert_consistent();
    }

    pub(super) fn finish(&mut self) {
        for _ in 0..20_000 {
            self.step();
            self.deliver(usize::MAX);
            if self.scheduler.is_idle() {
                return;
            }
        }
        panic!("the scheduler makes no progress");
    }

    pub(super) fn complete(&mut self, request: &Request) -> Client {
        let client = self.submit(request);
        self.finish();
        client
    }
}
