//! On the CPU an adapter has the same bits whatever else is in its batch, and so has the base.

use std::sync::Arc;

use reflexd_compute::InstructionSet;
use reflexd_model::Checkpoint;
use reflexd_step::Request;

use super::{ADAPTED, Expected, open, rescaled};
use crate::accuracy::cpu;
use crate::stages::in_stages;
use crate::support::{InProcess, bits, options, scoring, tiny};

/// One prompt for an adapter, for the base and for another adapter.
fn requests(architecture: &str) -> [Request; 3] {
    let checkpoint = Checkpoint::open(&tiny(architecture)).unwrap();
    let other = checkpoint.open_adapter(rescaled(architecture).path());
    let prompt = Expected::of(architecture).tokens;
    [Some(open(architecture)), None, Some(other.unwrap())].map(|adapter| Request {
        adapter,
        ..scoring(&prompt[..70], 12)
    })
}

#[test]
fn each_has_the_same_bits_alone_mixed_and_cached_and_shares_no_prefix() {
    for architecture in ADAPTED {
        let engine = || InProcess::new(cpu(InstructionSet::best()), architecture, options(40, 48));
        let mut requests = requests(architecture);
        let mut all_bits = Vec::new();
        for _ in 0..requests.len() {
            requests.rotate_left(1);
            let (alone, computed_alone) = engine().run(&requests[2..]);
            let alone = bits(alone);
            assert_eq!(alone.len(), 12);
            assert!(!all_bits.contains(&alone), "{architecture}");

            let mut shared = engine();
            let (mixed, computed) = shared.run(&requests);
            assert!(bits(mixed) == alone, "{architecture}");
            assert_eq!(computed, 3 * computed_alone, "{architecture}");

            let (cached, computed) = shared.run(&requests[2..]);
            assert!(bits(cached) == alone, "{architecture}");
            assert!(computed < computed_alone, "{architecture}");
            all_bits.push(alone);
        }
    }
}

#[test]
fn a_model_in_stages_has_the_bits_of_the_whole() {
    let checkpoint = Checkpoint::open(&tiny("qwen3_5")).unwrap();
    let mut whole = InProcess::new(cpu(InstructionSet::best()), "qwen3_5", options(40, 48));
    let mut split = in_stages(&checkpoint, options(40, 48));
    let requests = requests("qwen3_5");
    assert!(bits(split.run(&requests).0) == bits(whole.run(&requests).0));
}

#[test]
fn the_engine_does_not_keep_an_adapter_alive() {
    let mut engine = InProcess::new(cpu(InstructionSet::best()), "llama", options(40, 48));
    let [request, ..] = requests("llama");
    let weights = Arc::downgrade(&request.adapter.as_ref().unwrap().weights);
    engine.run(&[request]);
    assert_eq!(weights.strong_count(), 0);
}
