//! Holds adapters against PEFT, on each kind of file and back end.

use reflexd_compute::{Backend, InstructionSet, Reference};
use reflexd_model::{ModelOptions, Quantization};

use super::{ADAPTED, Expected, open};
use crate::accuracy::cpu;
use crate::support::{InProcess, options};

/// The distances from PEFT with the adapter and without it.
fn distances(backend: impl Backend, model: &str, quantization: Quantization) -> [f32; 2] {
    let expected = Expected::of(model.split('/').next().unwrap());
    let options = ModelOptions {
        quantization,
        ..options(32, 50)
    };
    let mut engine = InProcess::new(backend, model, options);
    let distances = [Some(open(model)), None]
        .map(|adapter| expected.distance(engine.run(&[expected.request(adapter)]).0));
    println!("{model}: {distances:.4?}");
    distances
}

#[test]
fn logprobs_match_peft_on_safetensors_and_on_gguf() {
    for architecture in ADAPTED {
        for model in [architecture, &format!("{architecture}/model-BF16.gguf")] {
            let on_the_reference = distances(Reference::default(), model, Quantization::None);
            let on_the_cpu = distances(cpu(InstructionSet::best()), model, Quantization::None);
            for [adapted, base] in [on_the_reference, on_the_cpu] {
                assert!(adapted <= 0.02, "{model} is off by {adapted}");
                assert!(base > 0.2, "{model} has an adapter that does nothing");
            }
        }
    }
}

#[test]
fn an_adapter_keeps_its_effect_over_quantized_weights() {
    let [adapted, base] = distances(cpu(InstructionSet::best()), "llama", Quantization::Q8_0);
    assert!(adapted > 0.02, "the weights were not quantized");
    assert!(adapted < base / 10.0);
}
