//! Where requests resume on a model with recurrent or sliding-window layers.

use reflexd_step::{Capacity, Mark, Request, SidePool, Token, Worth};

use super::behaviour::{assert_right, counting, request};
use super::fake::Rig;

const STATES: SidePool = SidePool::States { slots: 6 };

/// A tenth of what the longest prompts here would take.
const WINDOW: SidePool = SidePool::Window {
    tokens: 10,
    pages: 25,
};

fn rig(side: SidePool) -> Rig {
    Rig::new(Capacity {
        pages: 2000,
        page_tokens: 4,
        step_tokens: 16,
        side,
    })
}

fn marked(request: Request, marks: &[(usize, Worth)]) -> Request {
    Request {
        marks: marks
            .iter()
            .map(|&(position, worth)| Mark { position, worth })
            .collect(),
        ..request
    }
}

#[track_caller]
fn resumes_at(rig: &mut Rig, request: &Request) -> usize {
    let client = rig.complete(request);
    assert_right(&client, request);
    client.cached_tokens().unwrap()
}

#[test]
fn an_edit_resumes_from_the_mark_before_it() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        rig.complete(&marked(counting(0..1000, 3), &[(501, Worth::Turn)]));
        assert!((501..=504).contains(&resumes_at(&mut rig, &request([0..700, 2000..2010], 3))));
    }
}

#[test]
fn a_repeated_prompt_and_a_follow_up_lose_nothing() {
    for side in [STATES, WINDOW] {
        let (mut rig, mut request) = (rig(side), counting(0..1000, 30));
        let reply = rig.complete(&request).reply();
        assert_eq!(resumes_at(&mut rig, &request), 999);
        request.prompt.extend(reply.into_iter().chain([Token(50)]));
        assert_eq!(resumes_at(&mut rig, &request), 1029);
    }
}

#[test]
fn where_two_requests_have_parted_a_third_resumes() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        let starts = [1000, 2000, 3000]
            .map(|own| resumes_at(&mut rig, &request([0..53, own..own + 400], 1)));
        assert_eq!(starts, [0, 0, 53]);
    }
}

#[test]
fn eight_cold_requests_compute_their_trunk_once() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        let requests: Vec<Request> = (1..=8)
            .map(|own| request([0..301, own * 1000..own * 1000 + 3], 1))
            .collect();
        let clients: Vec<_> = requests.iter().map(|request| rig.submit(request)).collect();
        rig.finish();
        clients
            .iter()
            .zip(&requests)
            .for_each(|(client, request)| assert_right(client, request));
        assert_eq!(rig.model.computed, 301 + 8 * 3);
    }
}

#[test]
fn a_long_conversation_does_not_push_out_its_system_prompt() {
    for side in [STATES, WINDOW] {
        let (mut rig, mut turn) = (
            rig(side),
            marked(counting(0..120, 8), &[(100, Worth::Lasting)]),
        );
        for _ in 0..30 {
            let reply = rig.complete(&turn).reply();
            turn.prompt
                .extend(reply.into_iter().chain((0..12).map(Token)));
        }
        assert_eq!(resumes_at(&mut rig, &request([0..100, 2000..2010], 1)), 100);
    }
}

/// Each reply is rendered differently afterwards, so its end is never resumed from, and never superseded.
#[test]
fn abandoned_replies_push_out_neither_the_system_prompt_nor_the_last_question() {
    for side in [
        SidePool::States { slots: 8 },
        SidePool::Window {
            tokens: 10,
            pages: 35,
        },
    ] {
        let mut rig = rig(side);
        rig.complete(&marked(
            counting(0..200, 1),
            &[(100, Worth::Lasting), (195, Worth::Lasting)],
        ));
        for end in (230..900).step_by(30) {
            rig.complete(&marked(counting(0..end, 12), &[(100, Worth::Lasting)]));
        }
        assert_eq!(
            [100, 195].map(|kept| resumes_at(&mut rig, &request([0..kept, 2000..2010], 1))),
            [100, 195]
        );
    }
}

#[test]
fn a_trunk_outlasts_the_requests_that_go_first() {
    let mut rig = rig(SidePool::States { slots: 5 });
    let own = |own: u32| {
        marked(
            request([0..100, own * 1000..own * 1000 + 30], 5),
            &[(110, Worth::Turn), (120, Worth::Lasting)],
        )
    };
    let clients: Vec<_> = (1..=8).map(|index| rig.submit(&own(index))).collect();
    rig.finish();
    assert!(
        clients[1..]
            .iter()
            .all(|client| client.cached_tokens() == Some(100))
    );
}

#[test]
fn marks_of_little_worth_cost_few_steps_and_are_still_of_use() {
    let mut rig = rig(SidePool::States { slots: 100 });
    let marks: Vec<_> = (1..64)
        .map(|message| (5 * message, Worth::Chance))
        .collect();
    rig.complete(&marked(counting(0..320, 1), &marks));
    assert_eq!(rig.model.steps, 23);
    assert_eq!(resumes_at(&mut rig, &request([0..200, 2000..2010], 1)), 195);
}

#[test]
fn a_preempted_sequence_keeps_its_state() {
    let mut rig = Rig::new(Capacity {
        pages: 20,
        page_tokens: 4,
        step_tokens: 16,
        side: STATES,
    });
    let requests = [counting(0..30, 11), counting(100..130, 14)];
    let clients = requests.each_ref().map(|request| rig.submit(request));
    rig.finish();
    clients
        .iter()
        .zip(&requests)
        .for_each(|(client, request)| assert_right(client, request));
    assert_eq!(rig.model.computed, 40 + 43);
}
