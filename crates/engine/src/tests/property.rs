//! Random arrivals, cancellations and failures, with and without tiers, against a cache so small that it evicts and preempts all the time.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use reflexd_step::{
    Capacity, Mark, Priority, Request, Sampling, Scope, SidePool, Token, Worth, window_pages,
};

use super::client::Client;
use super::fake::{REPETITIVE, Rig, VOCABULARY, expected_reply};
use crate::{Ending, Listener};

#[derive(Clone, Debug)]
enum Action {
    /// A request whose prompt starts with `keep` tokens of an earlier conversation.
    Arrive {
        parent: Index,
        keep: usize,
        request: Box<Request>,
    },
    Leave(Index),
    Step,
    FailStep,
    /// For one step, the spans with this token fail.
    FailSpans(u32),
    /// Ends the oldest restore. Its block with this index fails.
    Deliver(usize),
    AwaitTool(Index),
    Restart,
}

fn request() -> impl Strategy<Value = Request> {
    let token = || (0..VOCABULARY).prop_map(Token);
    let tokens = |len| prop::collection::vec(token(), len);
    let priority = prop_oneof![3 => Just(Priority::Bulk), 1 => Just(Priority::Decision)];
    let worth = prop::sample::select(&[Worth::Chance, Worth::Turn, Worth::Lasting][..]);
    let marks = prop::collection::vec(
        (0..70usize, worth).prop_map(|(position, worth)| Mark { position, worth }),
        0..6,
    );
    (
        tokens(0..12),
        0..24usize,
        tokens(0..2),
        prop::bool::weighted(0.1),
        prop::sample::select(&[0, 1, 2, REPETITIVE, REPETITIVE][..]),
        priority,
        marks,
    )
        .prop_map(
            |(prompt, max_tokens, end_tokens, score_prompt, seed, priority, marks)| Request {
                scope: Scope([u8::from(seed == 2); 32]),
                marks,
                priority,
                prompt,
                max_tokens,
                end_tokens,
                score_prompt,
                sampling: Sampling {
                    seed,
                    ..Sampling::default()
                },
            },
        )
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        30 => (any::<Index>(), 0..60usize, request()).prop_map(|(parent, keep, request)| Action::Arrive { parent, keep, request: request.into() }),
        6 => any::<Index>().prop_map(Action::Leave),
        25 => (0..20usize).prop_map(Action::Deliver),
        6 => any::<Index>().prop_map(Action::AwaitTool),
        2 => Just(Action::Restart),
        90 => Just(Action::Step),
        1 => Just(Action::FailStep),
        2 => (0..VOCABULARY).prop_map(Action::FailSpans),
    ]
}

fn capacity() -> impl Strategy<Value = Capacity> {
    let sizes = (
        2..40usize,
        1..7usize,
        1..24usize,
        0..3,
        1..16usize,
        0..12usize,
    );
    sizes.prop_map(|(pages, page_tokens, step_tokens, kind, tokens, spare)| {
        let window = SidePool::Window {
            tokens,
            pages: window_pages(tokens, step_tokens, page_tokens).min(pages) + spare,
        };
        let side = [
            SidePool::None,
            window,
            SidePool::States { slots: 2 + spare },
        ][kind as usize];
        Capacity {
            pages,
            page_tokens,
            step_tokens,
            side,
        }
    })
}

/// What a client has received so far must be the start of the right answer, and all of it once it has ended well.
fn check(
    request: &Request,
    client: &Client,
    max_len: usize,
    any_step_failed: bool,
    has_tiers: bool,
) {
    let (reply, ending) = expected_reply(request, max_len);
    let scored = if request.score_prompt {
        &request.prompt[1..]
    } else {
        &[]
    };
    assert!(reply.starts_with(&client.reply()) && scored.starts_with(&client.scored()));
    assert!(
        client
            .cached_tokens()
            .is_none_or(|cached| cached < request.prompt.len())
    );
    match client.ending() {
        None => assert!(
            !client.is_gone() || has_tiers,
            "a client left and its request outlived a step"
        ),
        Some(Ending::Cancelled) => assert!(client.is_gone()),
        Some(Ending::Failed(_)) => assert!(any_step_failed),
        Some(actual) => assert_eq!(
            (client.reply(), &client.scored()[..], actual),
            (reply, scored, ending)
        ),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Every `Rig::step` also checks that no page has leaked or is held twice.
    #[test]
    fn every_request_gets_its_own_reply(capacity in capacity(), has_tiers in prop::bool::weighted(0.6), speculates: bool, actions in prop::collection::vec(action(), 1..150)) {
        let mut rig = if has_tiers { Rig::with_tiers(capacity) } else { Rig::new(capacity) };
        speculates.then(|| rig.speculate());
        let mut clients: Vec<(Request, Client)> = Vec::new();
        let mut any_step_failed = false;
        for action in actions {
            match action {
                Action::Arrive { parent, keep, request } => {
                    let mut request = *request;
                    if !clients.is_empty() {
                        let (earlier, client) = parent.get(&clients);
                        let history = earlier.prompt.iter().copied().chain(client.reply());
                        request.prompt.splice(0..0, history.take(keep));
                    }
                    request.prompt.resize(request.prompt.len().clamp(1, capacity.tokens()), Token(0));
                    let client = rig.submit(&request);
                    clients.push((request, client));
                }
                Action::Deliver(damaged) => rig.deliver(damaged),
                Action::Restart => {
                    rig.finish();
                    rig.restart();
                    speculates.then(|| rig.speculate());
                }
                Action::Leave(_) | Action::AwaitTool(_) if clients.is_empty() => {}
                Action::AwaitTool(which) => which.get(&clients).1.set_awaits_tool(true),
                Action::Leave(which) => which.get(&clients).1.leave(),
                Action::FailStep => (rig.model.fail_next_step, any_step_failed) = (true, true),
                Action::FailSpans(token) => (rig.model.unreadable_token, any_step_failed) = (Some(Token(token)), true),
                Action::Step => {
                    rig.step();
                    rig.model.unreadable_token = None;
                    clients.iter().for_each(|(request, client)| check(request, client, capacity.tokens(), any_step_failed, has_tiers));
                }
            }
        }
        rig.finish();
        for (request, client) in &clients {
            prop_assert!(client.ending().is_some());
            check(request, client, capacity.tokens(), any_step_failed, has_tiers);
        }
    }
}
