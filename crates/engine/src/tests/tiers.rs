//! What the engine promises when it has tiers below the device.

use std::time::Duration;

use reflexd_kv_block::{Block, BlockHash, Pool};
use std::sync::Arc;

use reflexd_step::{Adapter, Request, Scope, SidePool};

use super::rig::{Rig, assert_right, capacity, counting, decision, request};
use crate::cached_tokens::{CachedTokens, Obstacle};
use crate::listener::Ending;

const WINDOW: SidePool = SidePool::Window {
    tokens: 10,
    pages: 12,
};
const STATES: SidePool = SidePool::States { slots: 6 };

/// Returns a rig that has completed this request, and has then been restarted.
fn restarted(side: SidePool, request: &Request) -> Rig {
    let mut rig = Rig::with_tiers(capacity(32, side));
    rig.complete(request);
    rig.restart();
    rig
}

fn from_disk(tokens: usize, obstacle: Option<Obstacle>) -> Option<CachedTokens> {
    Some(CachedTokens {
        disk: tokens,
        obstacle,
        ..CachedTokens::default()
    })
}

#[test]
fn every_kind_of_model_resumes_after_a_restart() {
    for (side, restored) in [(SidePool::None, 48), (WINDOW, 48), (STATES, 49)] {
        let request = counting(0..50, 3);
        let client = restarted(side, &request).complete(&request);
        assert_eq!(client.cached_by_tier(), from_disk(restored, None));
        assert_right(&client, &request);
    }
}

#[test]
fn resuming_on_the_device_counts_as_a_use_in_the_tiers() {
    for (side, pool, start) in [(WINDOW, Pool::Windows, 12), (STATES, Pool::States, 20)] {
        let mut rig = Rig::with_tiers(capacity(32, side));
        rig.complete(&counting(0..22, 1));
        rig.store().contents().offloaded.clear();

        assert_eq!(rig.cached_tokens_of(&request([0..21, 100..130], 1)), 21);
        let is_resumed_from = |block: &Block| block.pool == pool && block.start == start;
        assert!(rig.store().contents().offloaded.iter().any(is_resumed_from));
    }
}

/// Files are named by these hashes, so a change would turn all that users have stored into misses.
/// The values are from the `blake3` package for Python.
#[test]
fn block_hashes_are_those_of_the_first_format() {
    let rig = restarted(SidePool::None, &counting(0..5, 1));
    let saved: Vec<Block> = rig.store().contents().saved.keys().copied().collect();

    assert_eq!(saved.len(), 1);
    assert_eq!(
        saved[0].parent_hash,
        BlockHash(0x2e2b51287870e128b1d9dfbf544e526b)
    );
    assert_eq!(saved[0].hash, BlockHash(0x7642c0f4df80f0194b3a14c961d82a0d));
}

#[test]
fn an_evicted_prefix_is_restored_while_a_decode_goes_on() {
    let mut rig = Rig::with_tiers(capacity(16, SidePool::None));
    let first = counting(0..41, 1);
    rig.complete(&first);
    rig.complete(&counting(100..150, 1));

    let decoding = rig.submit(&counting(200..202, 8));
    let again = rig.submit(&first);
    rig.steps(5);
    assert_eq!(decoding.reply().len(), 5);
    assert_eq!(again.cached_tokens(), None);

    rig.finish();
    let expected = CachedTokens {
        device: 12,
        disk: 28,
        ..CachedTokens::default()
    };
    assert_eq!(again.cached_by_tier(), Some(expected));
    assert_right(&again, &first);
}

#[test]
fn requests_that_arrive_together_restore_their_shared_prefix_once() {
    let mut rig = restarted(SidePool::None, &counting(0..41, 1));
    let requests = [100, 200, 300].map(|own| request([0..40, own..own + 2], 1));
    let clients = rig.submit_all(&requests);
    rig.finish();

    assert_eq!(rig.store().contents().num_loaded, 10);
    for client in clients {
        assert_eq!(client.cached_tokens(), Some(40));
    }
}

#[test]
fn a_tier_that_is_slower_than_computing_is_passed_over() {
    for (load_ms, restored, obstacle) in [(3, 40, None), (5, 0, Some(Obstacle::SlowTier))] {
        let mut rig = restarted(SidePool::None, &counting(0..41, 1));
        rig.store().contents().load_time = Duration::from_millis(load_ms);
        // This shows the scheduler that a page of four tokens takes four milliseconds to compute.
        rig.complete(&counting(100..116, 1));

        let client = rig.complete(&counting(0..41, 1));
        assert_eq!(client.cached_by_tier(), from_disk(restored, obstacle));
    }
}

#[test]
fn a_damaged_block_costs_only_what_follows_it() {
    let request = counting(0..41, 4);
    let mut rig = restarted(SidePool::None, &request);
    let client = rig.submit(&request);
    rig.step();
    rig.deliver(Some(6));
    rig.finish();

    assert_eq!(
        client.cached_by_tier(),
        from_disk(24, Some(Obstacle::Unreadable))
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
            rig.deliver(Some(0));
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

        let needs_every_page = rig.submit(&counting(1000..1128, 0));
        rig.step();
        assert_eq!(client.ending(), None);
        assert_eq!(needs_every_page.cached_tokens(), None);

        rig.finish();
        assert_eq!(client.ending(), Some(Ending::Cancelled));
        assert_eq!(needs_every_page.ending(), Some(Ending::Length));
        assert_eq!(rig.store().contents().num_loaded, 1);
    }
}

#[test]
fn pages_without_their_snapshot_are_reported_and_not_loaded() {
    let mut rig = restarted(STATES, &counting(0..41, 1));
    rig.store()
        .contents()
        .saved
        .retain(|block, _| block.pool == Pool::Pages);

    let client = rig.complete(&counting(0..41, 1));
    assert_eq!(
        client.cached_by_tier(),
        from_disk(0, Some(Obstacle::NotResumable))
    );
    assert_eq!(rig.store().contents().num_loaded, 0);
}

#[test]
fn scopes_share_nothing_in_any_tier_and_wait_for_no_other() {
    assert_kept_apart(|scope| Request {
        scope: Scope([scope; 32]),
        ..counting(0..21, 1)
    });
}

#[test]
fn adapters_share_nothing_with_each_other_or_with_the_base() {
    assert_kept_apart(|number| Request {
        adapter: (number > 1).then(|| Adapter {
            digest: [number; 32],
            weights: Arc::new(()),
        }),
        ..counting(0..21, 1)
    });
}

/// `in_scope` makes the same request, but for what must keep its cached tokens apart.
fn assert_kept_apart(in_scope: impl Fn(u8) -> Request) {
    for side in [SidePool::None, WINDOW, STATES] {
        let mut rig = restarted(side, &in_scope(1));
        let together = rig.submit_all(&[in_scope(2), in_scope(3)]);
        rig.finish();
        for client in together {
            assert_eq!(client.cached_by_tier(), Some(CachedTokens::default()));
        }

        assert_eq!(rig.cached_tokens_of(&in_scope(4)), 0);
        assert_eq!(rig.cached_tokens_of(&in_scope(3)), 20);
        assert_eq!(rig.cached_tokens_of(&in_scope(1)), 20);
    }
}

#[test]
fn decisions_are_not_offloaded() {
    let rig = restarted(STATES, &decision(0..41));
    assert!(rig.store().contents().saved.is_empty());
}
