//! What the tiers below the device promise, and the order of eviction and of the queue.

use std::time::Duration;

use reflexd_step::{Capacity, Priority, Request, Scope, SidePool, Token};

use super::behaviour::{assert_right, counting, request};
use super::fake::Rig;
use crate::{Ending, Key, Obstacle, Pool, Reuse};

const WINDOW: SidePool = SidePool::Window {
    tokens: 10,
    pages: 12,
};
const STATES: SidePool = SidePool::States { slots: 6 };

fn capacity(pages: usize, side: SidePool) -> Capacity {
    Capacity {
        pages,
        page_tokens: 4,
        step_tokens: 16,
        side,
    }
}

/// One that has been restarted after this request.
fn restarted(side: SidePool, request: &Request) -> Rig {
    let mut rig = Rig::with_tiers(capacity(32, side));
    rig.complete(request);
    rig.restart();
    rig
}

#[test]
fn every_kind_of_model_resumes_after_a_restart() {
    for (side, disk) in [(SidePool::None, 48), (WINDOW, 48), (STATES, 49)] {
        let request = counting(0..50, 3);
        let client = restarted(side, &request).complete(&request);
        assert_eq!(
            client.reuse(),
            Some(Reuse {
                disk,
                ..Reuse::default()
            })
        );
        assert_right(&client, &request);
    }
}

#[test]
fn resuming_on_the_device_counts_as_a_use_in_the_tiers() {
    for (side, pool, start) in [(WINDOW, Pool::Windows, 12), (STATES, Pool::States, 20)] {
        let mut rig = Rig::with_tiers(capacity(32, side));
        rig.complete(&counting(0..22, 1));
        rig.store().contents().offered.clear();
        assert_eq!(
            rig.complete(&request([0..21, 100..130], 1)).cached_tokens(),
            Some(21)
        );
        assert!(
            rig.store()
                .contents()
                .offered
                .iter()
                .any(|block| (block.pool, block.start) == (pool, start))
        );
    }
}

/// Files are named by these, so a change would turn all that users have stored into misses. The values are from
/// the `blake3` package for Python.
#[test]
fn keys_are_those_of_the_first_format() {
    let rig = restarted(SidePool::None, &counting(0..5, 1));
    let saved: Vec<_> = rig
        .store()
        .contents()
        .saved
        .keys()
        .map(|block| (block.parent, block.key))
        .collect();
    assert_eq!(
        saved,
        [(
            Key(0x2e2b51287870e128b1d9dfbf544e526b),
            Key(0x7642c0f4df80f0194b3a14c961d82a0d)
        )]
    );
}

#[test]
fn an_evicted_prefix_is_restored_while_a_stream_goes_on() {
    let (mut rig, first) = (
        Rig::with_tiers(capacity(16, SidePool::None)),
        counting(0..41, 1),
    );
    rig.complete(&first);
    rig.complete(&counting(100..150, 1));
    let (stream, again) = (rig.submit(&counting(200..202, 8)), rig.submit(&first));
    (0..5).for_each(|_| rig.step());
    assert_eq!((stream.reply().len(), again.reuse()), (5, None));
    rig.finish();
    assert_eq!(
        again.reuse(),
        Some(Reuse {
            device: 12,
            disk: 28,
            ..Reuse::default()
        })
    );
    assert_right(&again, &first);
}

#[test]
fn requests_that_arrive_together_restore_their_trunk_once() {
    let mut rig = restarted(SidePool::None, &counting(0..41, 1));
    let clients = [100, 200, 300].map(|own| rig.submit(&request([0..40, own..own + 2], 1)));
    rig.finish();
    assert_eq!(
        (
            rig.store().contents().loaded,
            clients.map(|client| client.cached_tokens().unwrap())
        ),
        (10, [40; 3])
    );
}

#[test]
fn a_tier_that_is_slower_than_computing_is_passed_over() {
    for (milliseconds, disk, obstacle) in [(3, 40, None), (5, 0, Some(Obstacle::SlowTier))] {
        let mut rig = restarted(SidePool::None, &counting(0..41, 1));
        rig.store().contents().block_cost = Duration::from_millis(milliseconds);
        // This shows that a page of four tokens takes four milliseconds.
        rig.complete(&counting(100..116, 1));
        assert_eq!(
            rig.complete(&counting(0..41, 1)).reuse(),
            Some(Reuse {
                disk,
                obstacle,
                ..Reuse::default()
            })
        );
    }
}

#[test]
fn a_damaged_block_costs_only_what_follows_it() {
    let request = counting(0..41, 4);
    let mut rig = restarted(SidePool::None, &request);
    let client = rig.submit(&request);
    rig.step();
    rig.deliver(6);
    rig.finish();
    assert_eq!(
        client.reuse(),
        Some(Reuse {
            disk: 24,
            obstacle: Some(Obstacle::Unreadable),
            ..Reuse::default()
        })
    );
    assert_right(&client, &request);
}

#[test]
fn restores_that_always_fail_end_in_computing() {
    for side in [WINDOW, STATES] {
        let request = counting(0..41, 4);
        let mut rig = restarted(side, &request);
        let client = rig.submit(&request);
        for _ in 0..20 {
            rig.step();
            rig.deliver(0);
        }
        assert_right(&client, &request);
    }
}

#[test]
fn a_client_that_leaves_during_a_restore_frees_its_pages_once_that_has_stopped() {
    for side in [SidePool::None, WINDOW, STATES] {
        let mut rig = restarted(side, &counting(0..100, 1));
        let client = rig.submit(&counting(0..100, 1));
        rig.step();
        client.leave();
        let whole_cache = rig.submit(&counting(1000..1128, 0));
        rig.step();
        assert_eq!((client.ending(), whole_cache.reuse()), (None, None));
        rig.finish();
        assert_eq!(
            (client.ending(), whole_cache.ending()),
            (Some(Ending::Cancelled), Some(Ending::Length))
        );
        assert_eq!(rig.store().contents().loaded, 1);
    }
}

#[test]
fn pages_without_their_snapshot_are_reported_and_not_loaded() {
    let mut rig = restarted(STATES, &counting(0..41, 1));
    rig.store()
        .contents()
        .saved
        .retain(|block, _| block.pool == Pool::Pages);
    let reuse = rig.complete(&counting(0..41, 1)).reuse();
    assert_eq!(
        reuse,
        Some(Reuse {
            obstacle: Some(Obstacle::NotResumable),
            ..Reuse::default()
        })
    );
}

#[test]
fn scopes_share_nothing_in_any_tier_and_wait_for_no_other() {
    for side in [SidePool::None, WINDOW, STATES] {
        let of = |scope| Request {
            scope: Scope([scope; 32]),
            ..counting(0..21, 1)
        };
        let mut rig = restarted(side, &of(1));
        let together = [2, 3].map(|scope| rig.submit(&of(scope)));
        rig.finish();
        assert_eq!(
            together.map(|client| client.reuse()),
            [Some(Reuse::default()); 2]
        );
        assert_eq!(
            [4, 3, 1].map(|scope| rig.complete(&of(scope)).cached_tokens().unwrap()),
            [0, 20, 20]
        );
    }
}

#[test]
fn decisions_are_not_stored() {
    let rig = restarted(
        STATES,
        &Request {
            priority: Priority::Decision,
            ..counting(0..41, 1)
        },
    );
    assert!(rig.store().contents().saved.is_empty());
}

fn flood(rig: &mut Rig, first_token: u32) {
    (0..4).for_each(|index| {
        drop(rig.complete(&counting(
            first_token + 20 * index..first_token + 20 * (index + 1),
            1,
        )))
    });
}

#[test]
fn a_shared_trunk_outlasts_one_off_prompts_for_a_while() {
    let mut rig = Rig::new(capacity(16, SidePool::None));
    for own in [100, 200] {
        rig.complete(&request([0..20, own..own + 24], 1));
    }
    flood(&mut rig, 1000);
    assert_eq!(
        rig.complete(&request([0..20, 200..224], 1)).cached_tokens(),
        Some(20)
    );
    rig.wait(Duration::from_secs(3600));
    flood(&mut rig, 2000);
    assert_eq!(rig.complete(&counting(0..20, 1)).cached_tokens(), Some(0));
}

#[test]
fn a_conversation_that_waits_for_a_tool_outlasts_one_off_prompts() {
    for (awaits_tool, cached) in [(true, 20), (false, 0)] {
        let (mut rig, mut turn) = (Rig::new(capacity(16, SidePool::None)), counting(0..20, 1));
        let client = rig.submit(&turn);
        client.set_awaits_tool(awaits_tool);
        rig.finish();
        flood(&mut rig, 1000);
        turn.prompt.push(Token(50));
        assert_eq!(rig.complete(&turn).cached_tokens(), Some(cached));
    }
}

#[test]
fn the_best_cached_request_goes_first_and_starves_no_other() {
    let mut rig = Rig::new(capacity(16, SidePool::None));
    rig.complete(&counting(0..40, 1));
    let (cold, warm) = (
        rig.submit(&counting(100..150, 1)),
        rig.submit(&counting(0..42, 3)),
    );
    rig.step();
    assert_eq!((cold.reuse(), warm.cached_tokens()), (None, Some(40)));
    for _ in 0..200 {
        rig.submit(&counting(0..42, 3));
        rig.step();
    }
    assert_eq!(cold.ending(), Some(Ending::Length));
}
