//! Drafts save steps where replies repeat, and are given up where they do not pay.

use std::time::Duration;

use reflexd_step::{Capacity, Request, Sampling, Scope, SidePool, Token};

use super::behaviour::{assert_right, counting};
use super::fake::{REPETITIVE, Rig, expected_reply};

const REPLY: usize = 300;

fn rig(side: SidePool) -> Rig {
    Rig::new(Capacity {
        pages: 200,
        page_tokens: 4,
        step_tokens: 32,
        side,
    })
}

fn seeded(seed: u64) -> Request {
    Request {
        sampling: Sampling {
            seed,
            ..Sampling::default()
        },
        ..counting(100..110, REPLY)
    }
}

/// The steps that a request takes.
fn steps(rig: &mut Rig, request: &Request) -> usize {
    let before = rig.model.steps;
    assert_eq!(
        rig.complete(request).reply(),
        expected_reply(request, usize::MAX).0
    );
    rig.model.steps - before
}

#[test]
fn a_repetitive_reply_takes_fewer_steps_on_every_kind_of_model() {
    for side in [
        SidePool::None,
        SidePool::Window {
            tokens: 10,
            pages: 12,
        },
        SidePool::States { slots: 2 },
    ] {
        let mut rig = rig(side);
        let (counts, steps) = (rig.speculate(), steps(&mut rig, &seeded(REPETITIVE)));
        assert!(
            steps < REPLY * 2 / 3 && counts.accepted() < counts.drafted(),
            "{side:?}: {steps} steps, {counts:?}"
        );
    }
}

#[test]
fn a_reply_is_drafted_from_an_earlier_one_of_its_own_scope_only() {
    let mut rig = rig(SidePool::None);
    rig.speculate();
    let stranger = Request {
        scope: Scope([1; 32]),
        ..seeded(0)
    };
    let [first, again, elsewhere] =
        [seeded(0), seeded(0), stranger].map(|request| steps(&mut rig, &request));
    assert!(
        again < REPLY / 8 && first.min(elsewhere) > REPLY / 2,
        "{first}, {again}, {elsewhere}"
    );
}

#[test]
fn drafting_costs_little_where_it_does_not_pay() {
    // Guesses are seldom right, or a drafted token costs as much as a step.
    for (seed, overhead) in [(0, 2), (REPETITIVE, 0)] {
        let mut rig = rig(SidePool::None);
        let counts = rig.speculate();
        rig.model.overhead = Duration::from_millis(overhead);
        let virtual_ms = steps(&mut rig, &seeded(seed)) as u64 * (overhead + 1) + counts.drafted();
        let undrafted_ms = REPLY as u64 * (overhead + 1);
        assert!(
            100 * virtual_ms <= 105 * undrafted_ms,
            "{virtual_ms} ms against {undrafted_ms}: {counts:?}"
        );
    }
}

#[test]
fn a_request_does_not_fail_for_a_token_that_was_only_drafted() {
    let mut rig = rig(SidePool::States { slots: 2 });
    let request = Request {
        prompt: [0, 1, 2, 3, 4, 9, 1, 2, 3].map(Token).into(),
        ..seeded(REPETITIVE)
    };
    let request = Request {
        max_tokens: 20,
        ..request
    };
    let (counts, client) = (rig.speculate(), rig.submit(&request));
    while client.reply().is_empty() {
        rig.step();
    }
    rig.model.unreadable_token = Some(Token(9));
    rig.finish();
    assert_right(&client, &request);
    assert_eq!(counts.drafted(), 0, "no draft had the unreadable token");
}
