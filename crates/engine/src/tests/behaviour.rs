//! One promise of the engine per test.

use std::ops::Range;

use reflexd_step::{Capacity, Priority, Request, SidePool, Token};

use super::client::Client;
use super::fake::{Rig, expected_reply};
use crate::Ending;

fn rig(pages: usize) -> Rig {
    Rig::new(Capacity {
        pages,
        page_tokens: 4,
        step_tokens: 16,
        side: SidePool::None,
    })
}

/// A request whose prompt is the given runs of token ids.
pub(super) fn request<const N: usize>(runs: [Range<u32>; N], max_tokens: usize) -> Request {
    Request {
        prompt: runs.into_iter().flatten().map(Token).collect(),
        max_tokens,
        ..Request::default()
    }
}

pub(super) fn counting(ids: Range<u32>, max_tokens: usize) -> Request {
    request([ids], max_tokens)
}

pub(super) fn assert_right(client: &Client, request: &Request) {
    assert_eq!(
        (client.reply(), client.ending().unwrap()),
        expected_reply(request, usize::MAX)
    );
}

#[test]
fn a_repeated_prompt_recomputes_only_its_last_token() {
    let (mut rig, request) = (rig(64), counting(0..30, 1));
    assert_eq!(rig.complete(&request).cached_tokens(), Some(0));
    let warm = rig.complete(&request);
    assert_eq!((warm.cached_tokens(), rig.model.computed), (Some(29), 31));
    assert_right(&warm, &request);
}

#[test]
fn reuse_reaches_the_exact_token_inside_a_page() {
    let mut rig = rig(64);
    rig.complete(&counting(0..30, 1));
    let branch = request([0..14, 100..110], 5);
    let client = rig.complete(&branch);
    assert_eq!((client.cached_tokens(), rig.model.copies), (Some(14), 1));
    assert_right(&client, &branch);
    assert_eq!(rig.complete(&counting(0..31, 1)).cached_tokens(), Some(30));
}

#[test]
fn a_follow_up_turn_reuses_the_reply_without_a_copy() {
    let (mut rig, mut request) = (rig(64), counting(0..10, 9));
    let reply = rig.complete(&request).reply();
    request
        .prompt
        .extend(reply.into_iter().chain([Token(50), Token(51)]));
    // The reply's last token was drawn but never computed.
    assert_eq!(
        (rig.complete(&request).cached_tokens(), rig.model.copies),
        (Some(18), 0)
    );
}

#[test]
fn cold_requests_that_arrive_together_compute_their_trunk_once() {
    let mut rig = rig(64);
    let requests = [100, 200, 300, 400].map(|own| request([0..50, own..own + 3], 1));
    let clients = requests.each_ref().map(|request| rig.submit(request));
    rig.finish();
    assert_eq!(rig.model.computed, 50 + 4 * 3);
    assert_eq!(
        clients
            .each_ref()
            .map(|client| client.cached_tokens().unwrap()),
        [0, 50, 50, 50]
    );
}

#[test]
fn forks_share_the_pages_of_their_prompt() {
    // Eight copies of this prompt would need 80 pages.
    let mut rig = rig(32);
    let mut fork = counting(0..40, 4);
    let clients = [1, 2, 3, 4, 5, 6, 7, 8].map(|seed| {
        fork.sampling.seed = seed;
        rig.submit(&fork)
    });
    (0..4).for_each(|_| rig.step());
    assert!(
        clients
            .iter()
            .all(|client| !client.reply().is_empty() && client.ending().is_none())
    );
}

#[test]
fn a_follower_takes_over_when_its_leader_leaves() {
    let (mut rig, request) = (rig(64), counting(0..100, 2));
    let (leader, follower) = (rig.submit(&request), rig.submit(&request));
    rig.step();
    leader.leave();
    rig.finish();
    assert_eq!(
        (follower.cached_tokens(), rig.model.computed),
        (Some(16), 101)
    );
}

#[test]
fn a_short_request_hurries_the_leader_that_it_waits_for() {
    let mut rig = rig(512);
    // The last of these is neither the oldest nor the shortest, so by itself it would get no tokens yet.
    for ids in [1000..1400, 2000..2300, 3000..3500] {
        rig.submit(&counting(ids, 1));
    }
    rig.step();
    let short = rig.submit(&request([3000..3010, 0..2], 1));
    (0..2).for_each(|_| rig.step());
    assert_eq!(
        (short.cached_tokens(), short.ending()),
        (Some(10), Some(Ending::Length))
    );
}

#[test]
fn a_long_prompt_does_not_stall_a_stream() {
    let mut rig = rig(128);
    let stream = rig.submit(&counting(0..3, 50));
    rig.step();
    let long = rig.submit(&counting(100..400, 1));
    for step in 2..20 {
        rig.step();
        assert_eq!(stream.reply().len(), step);
    }
    assert!(long.cached_tokens().is_some() && long.ending().is_none());
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut rig = rig(8);
    let (kept, evicted) = (counting(0..13, 1), counting(100..112, 1));
    for request in [&kept, &evicted, &kept, &counting(200..208, 1)] {
        rig.complete(request);
    }
    assert_eq!(rig.complete(&counting(0..14, 1)).cached_tokens(), Some(13));
    assert_eq!(rig.complete(&evicted).cached_tokens(), Some(8));
}

#[test]
fn admission_ignores_max_tokens_and_preemption_loses_nothing() {
    let mut rig = rig(10);
    let requests = [counting(0..6, 30), counting(100..106, 30)];
    let clients = requests.each_ref().map(|request| rig.submit(request));
    rig.step();
    assert!(clients.iter().all(|client| client.reply().len() == 1));
    rig.finish();
    assert!(
        rig.model.computed > 2 * 35,
        "nothing was recomputed, so nothing was preempted"
    );
    clients
        .iter()
        .zip(&requests)
        .for_each(|(client, request)| assert_right(client, request));
}

#[test]
fn a_client_that_leaves_stops_its_work_and_a_retry_resumes() {
    for (steps, done) in [(0, 0), (2, 32), (6, 43)] {
        let (mut rig, request) = (rig(64), counting(0..40, 20));
        let client = rig.submit(&request);
        (0..steps).for_each(|_| rig.step());
        client.leave();
        rig.step();
        assert_eq!(
            (client.ending(), rig.model.computed),
            (Some(Ending::Cancelled), done)
        );
        assert_eq!(rig.complete(&request).cached_tokens(), Some(done.min(39)));
    }
}

fn decision(ids: Range<u32>) -> Request {
    Request {
        priority: Priority::Decision,
        ..counting(ids, 1)
    }
}

#[test]
fn a_decision_goes_ahead_of_prompts_that_wait_for_pages() {
    let mut rig = rig(12);
    let (first, second) = (
        rig.submit(&counting(0..40, 1)),
        rig.submit(&counting(100..140, 1)),
    );
    rig.step();
    let decision = rig.submit(&decision(200..230));
    while decision.ending().is_none() {
        rig.step();
    }
    assert!(first.ending().is_some() && second.cached_tokens().is_none());
}

#[test]
fn endless_decisions_starve_no_prompt() {
    let (mut rig, request) = (rig(12), counting(0..40, 1));
    let client = rig.submit(&request);
    for start in (1..300).map(|n| n * 100) {
        rig.submit(&decision(start..start + 30));
        rig.step();
    }
    assert_right(&client, &request);
}

#[test]
fn a_scored_prompt_reports_every_token_even_when_cached() {
    let (mut rig, mut request) = (rig(64), counting(0..40, 0));
    rig.complete(&request);
    request.score_prompt = true;
    let client = rig.complete(&request);
    assert_eq!(
        (client.scored(), client.reply()),
        (request.prompt[1..].to_vec(), vec![])
    );
}

#[test]
fn prompts_that_cannot_run_fail_and_replies_stop_at_capacity() {
    let mut rig = rig(4);
    for ids in [0..0, 0..17] {
        assert!(matches!(
            rig.complete(&counting(ids, 1)).ending(),
            Some(Ending::Failed(_))
        ));
    }
    let client = rig.complete(&counting(0..10, usize::MAX));
    assert_eq!(
        (client.reply().len(), client.ending()),
        (6, Some(Ending::Length))
    );
}

#[test]
fn a_failed_pick_ends_only_its_own_request() {
    let mut rig = rig(64);
    let (mut poisoned, healthy) = (counting(0..5, 4), counting(100..105, 4));
    (
        poisoned.sampling.seed,
        poisoned.score_prompt,
        rig.model.poisoned_seed,
    ) = (13, true, Some(13));
    let (first, second) = (rig.submit(&poisoned), rig.submit(&healthy));
    rig.finish();
    assert!(matches!(first.ending(), Some(Ending::Failed(_))));
    assert_right(&second, &healthy);
}

#[test]
fn a_failed_span_ends_only_its_own_request_and_is_not_cached() {
    let (mut rig, doomed, healthy) = (rig(64), counting(0..22, 4), counting(100..105, 4));
    rig.model.unreadable_token = Some(Token(20));
    let first = rig.submit(&doomed);
    rig.step();
    let second = rig.submit(&healthy);
    rig.finish();
    assert!(matches!(first.ending(), Some(Ending::Failed(_))) && first.reply().is_empty());
    assert_right(&second, &healthy);

    rig.model.unreadable_token = None;
    let retry = rig.complete(&doomed);
    assert_eq!(retry.cached_tokens(), Some(16));
    assert_right(&retry, &doomed);
}

#[test]
fn each_step_announces_the_next_ones_tokens_whichever_request_they_are_from() {
    let mut rig = rig(64);
    for ids in [100..116, 200..250, 300..316, 400..405] {
        rig.submit(&counting(ids, 1));
    }
    rig.finish();
    assert_eq!((rig.model.computed, rig.model.surprises), (87, 16));
}
