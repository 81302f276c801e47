//! Random arrivals, cancellations and failures, with and without tiers and overlap, against
//! a cache so small that it evicts and preempts all the time.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use reflexd_step::{
    Capacity, Mark, Priority, Request, SamplingParams, Scope, Scored, SidePool, Token, Worth,
    max_window_pages,
};

use super::client::Client;
use super::fake_model::{GUIDED_SEED, REPETITIVE_SEED, VOCABULARY, expected_reply};
use super::rig::Rig;
use crate::listener::{Ending, Listener};

#[derive(Clone, Debug)]
enum Action {
    /// Submits a request whose prompt starts with `keep` tokens of an earlier conversation.
    Arrive {
        parent: Index,
        keep: usize,
        request: Box<Request>,
    },
    Leave(Index),
    Step,
    FailStep,
    /// Makes the spans with this token fail for one step.
    FailSpans(u32),
    /// Ends the oldest load. Its block with this index fails.
    Deliver(usize),
    AwaitTool(Index),
    Restart,
}

fn tokens(len: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Token>> {
    prop::collection::vec((0..VOCABULARY).prop_map(Token), len)
}

fn mark() -> impl Strategy<Value = Mark> {
    let worth = prop::sample::select(&[Worth::Unlikely, Worth::NextTurn, Worth::Lasting][..]);
    (0..70usize, worth).prop_map(|(position, worth)| Mark { position, worth })
}

fn scored() -> impl Strategy<Value = Scored> {
    prop_oneof![
        8 => Just(Scored::None),
        1 => Just(Scored::All),
        1 => prop::collection::btree_set(0..70usize, 0..12).prop_map(Scored::At),
    ]
}

prop_compose! {
    fn request()(
        prompt in tokens(0..12),
        max_tokens in 0..24usize,
        end_tokens in tokens(0..2),
        scored in scored(),
        seed in prop::sample::select(&[0, 1, 2, REPETITIVE_SEED, REPETITIVE_SEED, GUIDED_SEED][..]),
        priority in prop_oneof![3 => Just(Priority::Bulk), 1 => Just(Priority::Decision)],
        marks in prop::collection::vec(mark(), 0..6),
    ) -> Request {
        Request {
            adapter: None,
            scope: Scope([u8::from(seed == 2); 32]),
            marks,
            priority,
            prompt,
            max_tokens,
            end_tokens,
            scored,
            sampling: SamplingParams { seed, ..SamplingParams::default() },
        }
    }
}

prop_compose! {
    fn arrival()(parent in any::<Index>(), keep in 0..60usize, request in request()) -> Action {
        Action::Arrive { parent, keep, request: request.into() }
    }
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        30 => arrival(),
        6 => any::<Index>().prop_map(Action::Leave),
        25 => (0..20usize).prop_map(Action::Deliver),
        6 => any::<Index>().prop_map(Action::AwaitTool),
        2 => Just(Action::Restart),
        90 => Just(Action::Step),
        1 => Just(Action::FailStep),
        2 => (0..VOCABULARY).prop_map(Action::FailSpans),
    ]
}

prop_compose! {
    fn capacity()(
        pages in 2..40usize,
        page_tokens in 1..7usize,
        step_tokens in 1..24usize,
        kind_of_side_pool in 0..3,
        window_tokens in 1..16usize,
        spare in 0..12usize,
        short_step_tokens in prop_oneof![1 => Just(0), 3 => 1..32usize],
    ) -> Capacity {
        let min_window_pages = max_window_pages(window_tokens, step_tokens, page_tokens).min(pages);
        let side = match kind_of_side_pool {
            0 => SidePool::None,
            1 => SidePool::Window { tokens: window_tokens, pages: min_window_pages + spare },
            _ => SidePool::States { slots: 2 + spare },
        };
        let short_step_tokens = match side {
            SidePool::States { .. } => short_step_tokens.min(step_tokens),
            _ => 0,
        };
        Capacity { pages, page_tokens, step_tokens, side, short_step_tokens }
    }
}

#[derive(Clone, Copy, Debug)]
struct Features {
    has_tiers: bool,
    speculates: bool,
    overlaps: bool,
}

prop_compose! {
    fn features()(
        has_tiers in prop::bool::weighted(0.6),
        speculates: bool,
        overlaps in prop::bool::weighted(0.6),
    ) -> Features {
        Features { has_tiers, speculates, overlaps }
    }
}

/// A rig, with every request that it has been sent.
struct Simulation {
    rig: Rig,
    max_len: usize,
    features: Features,
    clients: Vec<(Request, Client)>,
    has_injected_failure: bool,
}

impl Simulation {
    fn new(capacity: Capacity, features: Features) -> Self {
        let rig = if features.has_tiers {
            Rig::with_tiers(capacity)
        } else {
            Rig::new(capacity)
        };
        let mut simulation = Self {
            rig,
            max_len: capacity.tokens(),
            features,
            clients: Vec::new(),
            has_injected_failure: false,
        };
        simulation.turn_features_on();
        simulation
    }

    fn turn_features_on(&mut self) {
        if self.features.speculates {
            self.rig.speculate();
        }
        if self.features.overlaps {
            self.rig.overlap();
        }
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Arrive {
                parent,
                keep,
                request,
            } => self.submit(*request, parent, keep),
            Action::Deliver(damaged) => self.rig.deliver(Some(damaged)),
            Action::Restart => {
                self.rig.finish();
                self.rig.restart();
                self.turn_features_on();
            }
            Action::AwaitTool(index) => {
                if let Some((_, client)) = self.choose(index) {
                    client.set_awaits_tool(true);
                }
            }
            Action::Leave(index) => {
                if let Some((_, client)) = self.choose(index) {
                    client.leave();
                }
            }
            Action::FailStep => {
                self.rig.model.fail_next_step = true;
                self.has_injected_failure = true;
            }
            Action::FailSpans(token) => {
                self.rig.model.unreadable_token = Some(Token(token));
                self.has_injected_failure = true;
            }
            Action::Step => {
                self.rig.step();
                self.rig.model.unreadable_token = None;
                for (request, client) in &self.clients {
                    self.check(request, client);
                }
            }
        }
    }

    fn choose(&self, index: Index) -> Option<&(Request, Client)> {
        if self.clients.is_empty() {
            return None;
        }
        Some(index.get(&self.clients))
    }

    fn submit(&mut self, mut request: Request, parent: Index, keep: usize) {
        if let Some((earlier, client)) = self.choose(parent) {
            let history = earlier.prompt.iter().copied().chain(client.reply());
            request.prompt.splice(0..0, history.take(keep));
        }
        let len = request.prompt.len().clamp(1, self.max_len);
        request.prompt.resize(len, Token(0));

        let client = self.rig.submit(&request);
        self.clients.push((request, client));
    }

    /// What a client has received so far must be the start of the right answer, and must be all of
    /// it once the request has ended well.
    fn check(&self, request: &Request, client: &Client) {
        let (reply, ending) = expected_reply(request, self.max_len);
        let mut scored = Vec::new();
        for position in request.scored.positions(request.prompt.len()) {
            scored.push(request.prompt[position + 1]);
        }
        assert!(reply.starts_with(&client.reply()));
        assert!(scored.starts_with(&client.scored()));
        if let Some(cached) = client.cached_tokens() {
            assert!(cached < request.prompt.len());
        }

        match client.ending() {
            // Only a request that is being restored may outlast its client.
            None => assert!(
                !client.is_cancelled() || self.features.has_tiers,
                "a client left and its request outlived a step"
            ),
            Some(Ending::Cancelled) => assert!(client.is_cancelled()),
            Some(Ending::Failed(_)) => assert!(self.has_injected_failure),
            Some(actual) => {
                assert_eq!(actual, ending);
                assert_eq!(client.reply(), reply);
                assert_eq!(client.scored(), scored);
            }
        }
    }

    fn finish(mut self) {
        self.rig.finish();
        for (request, client) in &self.clients {
            assert!(client.ending().is_some());
            self.check(request, client);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Every step also checks that no page has leaked or is held twice.
    #[test]
    fn every_request_gets_its_own_reply(
        capacity in capacity(),
        features in features(),
        actions in prop::collection::vec(action(), 1..150),
    ) {
        let mut simulation = Simulation::new(capacity, features);
        for action in actions {
            simulation.apply(action);
        }
        simulation.finish();
    }
}
