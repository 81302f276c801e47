//! An adapter over packed weights does what it does over the same weights as floats.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use reflexd_checkpoint::Tensors;
use reflexd_compute::InstructionSet;
use reflexd_model::Checkpoint;
use reflexd_step::{Request, Scored};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::arrays::{self, Array, Arrays};
use super::{Expected, TOLERANCE, copy, edit_quantization, path};
use crate::accuracy::{assert_within, cpu};
use crate::support::{InProcess, options, picks, scoring};

fn floats(shape: Vec<usize>, values: impl IntoIterator<Item = f32>) -> Array {
    Array {
        dtype: "F32".into(),
        shape,
        bytes: values.into_iter().flat_map(f32::to_le_bytes).collect(),
    }
}

/// Returns the checkpoint in floats, and a random adapter for all of its projections.
fn twin_and_adapter(name: &str) -> [TempDir; 2] {
    let mut draws = fastrand::Rng::with_seed(0);
    let mut weights = Arrays::new();
    let mut factors = Arrays::new();
    let tensors = Tensors::open(&path(name)).unwrap();
    for (name, tensor) in BTreeMap::from_iter(tensors.iter()) {
        let values = tensor.values().unwrap();
        weights.insert(name.into(), floats(tensor.shape.clone(), values));
        if let Some(module) = name.strip_suffix("_proj.weight") {
            for (factor, shape) in [("A", [2, tensor.columns()]), ("B", [tensor.shape[0], 2])] {
                let values = (0..shape[0] * shape[1]).map(|_| 0.3 * (draws.f32() - 0.5));
                let name = format!("base_model.model.{module}_proj.lora_{factor}.weight");
                factors.insert(name, floats(shape.into(), values));
            }
        }
    }

    let twin = copy(name);
    arrays::write(&weights, &twin.path().join("model.safetensors"));
    edit_quantization(twin.path(), Value::Null);
    let adapter = TempDir::new().unwrap();
    arrays::write(&factors, &adapter.path().join("adapter_model.safetensors"));
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 4});
    fs::write(
        adapter.path().join("adapter_config.json"),
        config.to_string(),
    )
    .unwrap();
    [twin, adapter]
}

fn logprobs(model: &Path, adapter: Option<&Path>, tokens: &[u32]) -> Vec<f32> {
    let checkpoint = Checkpoint::open(model).unwrap();
    let request = Request {
        adapter: adapter.map(|folder| checkpoint.open_adapter(folder).unwrap()),
        scored: Scored::All,
        ..scoring(tokens, 0)
    };
    let mut engine = InProcess::new(cpu(InstructionSet::best()), model, options(8, 50));
    let picks = picks(engine.run(&[request]).0).into_iter();
    picks.map(|pick| pick.logprobs.unwrap().picked).collect()
}

/// With act-order the weights take their inputs in another order than the adapter does.
#[test]
fn an_adapter_does_the_same_over_packed_weights() {
    for name in ["gptq_act_order", "awq", "ct_nvfp4"] {
        let tokens = Expected::of(name).tokens;
        let [twin, adapter] = twin_and_adapter(name);
        let packed = logprobs(&path(name), Some(adapter.path()), &tokens);
        let in_floats = logprobs(twin.path(), Some(adapter.path()), &tokens);
        assert_within(TOLERANCE, &packed, &in_floats, name);

        let base = logprobs(&path(name), None, &tokens);
        let mut changes = packed
            .iter()
            .zip(base)
            .map(|(with, without)| with - without);
        assert!(changes.any(|change| change.abs() > 10.0 * TOLERANCE));
    }
}
