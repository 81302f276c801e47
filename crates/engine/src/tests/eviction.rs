//! The order in which the device evicts cached prefixes.

use std::time::Duration;

use reflexd_step::Token;

use super::rig::{Rig, counting, request};

/// Runs prompts that nothing repeats, and that together are more than 16 pages hold.
fn flood(rig: &mut Rig, first_token: u32) {
    for index in 0..4 {
        let start = first_token + 20 * index;
        rig.complete(&counting(start..start + 20, 1));
    }
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut rig = Rig::with_pages(8);
    let kept = counting(0..13, 1);
    let evicted = counting(100..112, 1);
    for request in [&kept, &evicted, &kept, &counting(200..208, 1)] {
        rig.complete(request);
    }

    assert_eq!(rig.cached_tokens_of(&counting(0..14, 1)), 13);
    assert_eq!(rig.cached_tokens_of(&evicted), 8);
}

#[test]
fn a_shared_prefix_outlasts_one_off_prompts_for_a_while() {
    let mut rig = Rig::with_pages(16);
    for own in [100, 200] {
        rig.complete(&request([0..20, own..own + 24], 1));
    }
    flood(&mut rig, 1000);
    assert_eq!(rig.cached_tokens_of(&request([0..20, 200..224], 1)), 20);

    rig.wait(Duration::from_secs(3600));
    flood(&mut rig, 2000);
    assert_eq!(rig.cached_tokens_of(&counting(0..20, 1)), 0);
}

#[test]
fn a_conversation_that_waits_for_a_tool_outlasts_one_off_prompts() {
    for (awaits_tool, cached) in [(true, 20), (false, 0)] {
        let mut rig = Rig::with_pages(16);
        let mut turn = counting(0..20, 1);
        let client = rig.submit(&turn);
        client.set_awaits_tool(awaits_tool);
        rig.finish();

        flood(&mut rig, 1000);
        turn.prompt.push(Token(50));
        assert_eq!(rig.cached_tokens_of(&turn), cached);
    }
}
