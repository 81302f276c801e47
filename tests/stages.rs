//! A model whose layers are split into stages gives the bits of the whole.

use std::sync::Arc;

use reflexd_compute::InstructionSet;
use reflexd_engine::DraftSource::Mtp;
use reflexd_model::{Checkpoint, Model, ModelOptions, Stage, Stages};

use crate::accuracy::cpu;
use crate::draft_heads::Trained;
use crate::support::{ARCHITECTURES, Expected, InProcess, bits, options, scoring, tiny};

/// Each layer is a stage.
pub(crate) fn in_stages(checkpoint: &Checkpoint, options: ModelOptions) -> InProcess<Stages> {
    let layers = checkpoint.config.num_hidden_layers;
    let mut stages = Stages::default();
    for layer in 0..layers {
        let backend = cpu(InstructionSet::best());
        let stage = Stage::new(layer..layer + 1, layers);
        stages
            .push(Model::load_stage(backend, checkpoint, stage, options, Arc::default()).unwrap());
    }
    InProcess::running(stages)
}

#[test]
fn every_architecture_has_the_same_bits_cold_cached_and_drafted() {
    let mut whole_only = Vec::new();
    for &architecture in ARCHITECTURES {
        let checkpoint = Checkpoint::open(&tiny(architecture)).unwrap();
        if !checkpoint.can_be_split() {
            whole_only.push(architecture);
            continue;
        }
        let mut whole = InProcess::new(cpu(InstructionSet::best()), architecture, options(40, 64));
        let mut split = in_stages(&checkpoint, options(40, 64));
        let counts = split.speculate();

        // Each reply is drafted from the one before, which it follows for a while.
        let mut request = scoring(&Expected::of(architecture).tokens[..330], 30);
        request.sampling.temperature = 0.0;
        for penalty in [0.0, 0.0, 0.05] {
            request.sampling.frequency_penalty = penalty;
            let request = [request.clone()];
            let expected = bits(whole.run(&request).0);
            assert_eq!(expected.len(), 30);
            assert!(bits(split.run(&request).0) == expected, "{architecture}");
        }
        assert!(counts.accepted() > 0, "{architecture}");
    }
    assert_eq!(whole_only, ["gemma4"]);
}

#[test]
fn the_last_stage_drafts_and_all_stages_rewind() {
    for model in ["qwen3_5_mtp", "qwen4_exp_mtp"] {
        let request = [Trained::of(model).reciting(8, 120, 0)];
        let mut whole = InProcess::new(cpu(InstructionSet::best()), model, options(40, 64));
        let checkpoint = Checkpoint::open(&tiny(model)).unwrap();
        let mut split = in_stages(
            &checkpoint.with_mtp_head().unwrap().unwrap(),
            options(40, 64),
        );
        let counts = split.speculate();

        assert!(
            bits(split.run(&request).0) == bits(whole.run(&request).0),
            "{model}"
        );
        let accepted = counts.accepted_from(Mtp);
        assert!(
            (40..counts.drafted_by(Mtp)).contains(&accepted),
            "{model}: {counts:?}"
        );
    }
}
