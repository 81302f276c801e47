//! Where requests resume on a model with recurrent or sliding-window layers.

use reflexd_step::{Mark, Request, SidePool, Token, Worth};

use super::rig::{Rig, assert_right, capacity, counting, request};

const STATES: SidePool = SidePool::States { slots: 6 };

/// This pool has a tenth of the pages that the longest prompts here would take.
const WINDOW: SidePool = SidePool::Window {
    tokens: 10,
    pages: 25,
};

/// The main pool is so large that only the side pool evicts.
fn rig(side: SidePool) -> Rig {
    Rig::new(capacity(2000, side))
}

fn marked(mut request: Request, marks: &[(usize, Worth)]) -> Request {
    for &(position, worth) in marks {
        request.marks.push(Mark { position, worth });
    }
    request
}

/// Completes a request, checks its reply, and returns where it resumed.
#[track_caller]
fn resumes_at(rig: &mut Rig, request: &Request) -> usize {
    let client = rig.complete(request);
    assert_right(&client, request);
    client.cached_tokens().unwrap()
}

/// A request that counts up to `len` like the others, and then diverges from them.
fn diverging_at(len: u32) -> Request {
    request([0..len, 2000..2010], 1)
}

#[test]
fn an_edit_resumes_from_the_mark_before_it() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        rig.complete(&marked(counting(0..1000, 3), &[(501, Worth::NextTurn)]));

        let position = resumes_at(&mut rig, &request([0..700, 2000..2010], 3));
        assert!((501..=504).contains(&position), "{position}");
    }
}

#[test]
fn a_repeated_prompt_and_a_follow_up_lose_nothing() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        let mut request = counting(0..1000, 30);
        let reply = rig.complete(&request).reply();
        assert_eq!(resumes_at(&mut rig, &request), 999);

        request.prompt.extend(reply);
        request.prompt.push(Token(50));
        assert_eq!(resumes_at(&mut rig, &request), 1029);
    }
}

#[test]
fn where_two_requests_have_diverged_a_third_resumes() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        for (own, position) in [(1000, 0), (2000, 0), (3000, 53)] {
            let request = request([0..53, own..own + 400], 1);
            assert_eq!(resumes_at(&mut rig, &request), position);
        }
    }
}

#[test]
fn eight_cold_requests_compute_their_shared_prefix_once() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        let requests: Vec<Request> = (1..=8)
            .map(|own| request([0..301, own * 1000..own * 1000 + 3], 1))
            .collect();
        let clients = rig.submit_all(&requests);
        rig.finish();

        for (client, request) in clients.iter().zip(&requests) {
            assert_right(client, request);
        }
        assert_eq!(rig.model.computed_tokens, 301 + 8 * 3);
    }
}

#[test]
fn a_long_conversation_does_not_push_out_its_system_prompt() {
    for side in [STATES, WINDOW] {
        let mut rig = rig(side);
        let mut turn = marked(counting(0..120, 8), &[(100, Worth::Lasting)]);
        for _ in 0..30 {
            let reply = rig.complete(&turn).reply();
            turn.prompt.extend(reply);
            turn.prompt.extend((0..12).map(Token));
        }
        assert_eq!(resumes_at(&mut rig, &diverging_at(100)), 100);
    }
}

/// Each reply is rendered differently afterwards, so its end is never resumed from, and is never
/// demoted either.
#[test]
fn abandoned_replies_push_out_neither_the_system_prompt_nor_the_last_question() {
    let states = SidePool::States { slots: 8 };
    let window = SidePool::Window {
        tokens: 10,
        pages: 35,
    };
    let system_prompt = (100, Worth::Lasting);
    let question = (195, Worth::Lasting);

    for side in [states, window] {
        let mut rig = rig(side);
        rig.complete(&marked(counting(0..200, 1), &[system_prompt, question]));
        for end in (230..900).step_by(30) {
            rig.complete(&marked(counting(0..end, 12), &[system_prompt]));
        }

        assert_eq!(resumes_at(&mut rig, &diverging_at(100)), 100);
        assert_eq!(resumes_at(&mut rig, &diverging_at(195)), 195);
    }
}

#[test]
fn a_shared_prefix_outlasts_the_requests_that_go_first() {
    let mut rig = rig(SidePool::States { slots: 5 });
    let marks = [(110, Worth::NextTurn), (120, Worth::Lasting)];
    let requests: Vec<Request> = (1..=8)
        .map(|own| marked(request([0..100, own * 1000..own * 1000 + 30], 5), &marks))
        .collect();
    let clients = rig.submit_all(&requests);
    rig.finish();

    for client in &clients[1..] {
        assert_eq!(client.cached_tokens(), Some(100));
    }
}

#[test]
fn marks_of_little_worth_cost_few_steps_and_are_still_of_use() {
    let mut rig = rig(SidePool::States { slots: 100 });
    let marks: Vec<_> = (1..64)
        .map(|message| (5 * message, Worth::Unlikely))
        .collect();
    rig.complete(&marked(counting(0..320, 1), &marks));

    assert_eq!(rig.model.steps, 23);
    assert_eq!(resumes_at(&mut rig, &diverging_at(200)), 195);
}

#[test]
fn a_preempted_sequence_keeps_its_state() {
    let mut rig = Rig::new(capacity(20, STATES));
    let requests = [counting(0..30, 11), counting(100..130, 14)];
    let clients = rig.submit_all(&requests);
    rig.finish();

    for (client, request) in clients.iter().zip(&requests) {
        assert_right(client, request);
    }
    assert_eq!(rig.model.computed_tokens, 40 + 43);
}
