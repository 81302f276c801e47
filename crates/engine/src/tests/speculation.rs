//! Drafts save steps where replies repeat, and are given up where they do not pay.

use std::time::Duration;

use reflexd_step::{Capacity, Request, Scope, SidePool, Token};

use super::fake_model::REPETITIVE_SEED;
use super::rig::{Rig, assert_right, capacity, counting};

const REPLY_TOKENS: usize = 300;

fn rig(side: SidePool) -> Rig {
    Rig::new(Capacity {
        step_tokens: 32,
        ..capacity(200, side)
    })
}

fn seeded(seed: u64) -> Request {
    let mut request = counting(100..110, REPLY_TOKENS);
    request.sampling.seed = seed;
    request
}

/// Completes a request, checks its reply, and returns how many steps it took.
fn steps_for(rig: &mut Rig, request: &Request) -> usize {
    let steps_before = rig.model.steps;
    assert_right(&rig.complete(request), request);
    rig.model.steps - steps_before
}

#[test]
fn a_repetitive_reply_takes_fewer_steps_on_every_kind_of_model() {
    let window = SidePool::Window {
        tokens: 10,
        pages: 12,
    };
    for side in [SidePool::None, window, SidePool::States { slots: 2 }] {
        let mut rig = rig(side);
        let counts = rig.speculate();
        let steps = steps_for(&mut rig, &seeded(REPETITIVE_SEED));

        assert!(steps < REPLY_TOKENS * 2 / 3, "{side:?}: {steps} steps");
        assert!(counts.accepted() < counts.drafted(), "{side:?}: {counts:?}");
    }
}

#[test]
fn a_reply_is_drafted_from_an_earlier_one_of_its_own_scope_only() {
    let mut rig = rig(SidePool::None);
    rig.speculate();
    let in_other_scope = Request {
        scope: Scope([1; 32]),
        ..seeded(0)
    };

    let first = steps_for(&mut rig, &seeded(0));
    let again = steps_for(&mut rig, &seeded(0));
    let elsewhere = steps_for(&mut rig, &in_other_scope);
    assert!(first > REPLY_TOKENS / 2, "{first}");
    assert!(again < REPLY_TOKENS / 8, "{again}");
    assert!(elsewhere > REPLY_TOKENS / 2, "{elsewhere}");
}

#[test]
fn drafting_costs_little_where_it_does_not_pay() {
    // In the first case guesses are seldom right. In the second a drafted token costs as much as a
    // whole step.
    for (seed, overhead_ms) in [(0, 2), (REPETITIVE_SEED, 0)] {
        let mut rig = rig(SidePool::None);
        let counts = rig.speculate();
        rig.model.step_overhead = Duration::from_millis(overhead_ms);
        let steps = steps_for(&mut rig, &seeded(seed)) as u64;

        let step_ms = overhead_ms + 1;
        let drafted_ms = steps * step_ms + counts.drafted();
        let undrafted_ms = REPLY_TOKENS as u64 * step_ms;
        assert!(
            100 * drafted_ms <= 105 * undrafted_ms,
            "{drafted_ms} ms against {undrafted_ms}: {counts:?}"
        );
    }
}

#[test]
fn a_request_does_not_fail_for_a_token_that_was_only_drafted() {
    let mut rig = rig(SidePool::States { slots: 2 });
    let counts = rig.speculate();
    let request = Request {
        prompt: [0, 1, 2, 3, 4, 9, 1, 2, 3].map(Token).into(),
        max_tokens: 20,
        ..seeded(REPETITIVE_SEED)
    };
    let client = rig.submit(&request);
    while client.reply().is_empty() {
        rig.step();
    }

    rig.model.unreadable_token = Some(Token(9));
    rig.finish();
    assert_right(&client, &request);

    // A draft whose span fails is not counted, and none is made after it.
    assert_eq!(counts.drafted(), 0, "no draft had the unreadable token");
    let undrafted_tokens = request.prompt.len() + request.max_tokens - 1;
    assert!(
        rig.model.computed_tokens > undrafted_tokens,
        "nothing was drafted"
    );
}
