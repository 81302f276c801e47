//! Adapters that are damaged, of another kind, or made for another model.

use std::fs;
use std::path::Path;

use reflexd_model::Checkpoint;
use serde_json::json;

use super::{folder, open};
use crate::assertions::assert_contains;
use crate::quantized_checkpoints::arrays::{self, Arrays};
use crate::support::{copy_of, edit_json, tiny};

const WEIGHTS: &str = "adapter_model.safetensors";
const FACTOR: &str = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight";

/// Opens the tiny Llama's adapter after an edit, and returns its digest.
fn open_edited(edit: impl FnOnce(&Path)) -> Result<[u8; 32], String> {
    let copy = copy_of("adapters/llama");
    edit(copy.path());
    let checkpoint = Checkpoint::open(&tiny("llama")).unwrap();
    let opened = checkpoint.open_adapter(copy.path());
    opened.map(|it| it.digest).map_err(|it| it.to_string())
}

fn open_with_arrays(edit: impl FnOnce(&mut Arrays)) -> Result<[u8; 32], String> {
    open_edited(|folder| {
        let mut all = arrays::read(folder);
        edit(&mut all);
        arrays::write(&all, &folder.join(WEIGHTS));
    })
}

#[test]
fn what_is_more_than_a_plain_lora_is_refused() {
    for (changes, cause) in [
        (json!({"use_dora": true}), "`use_dora`"),
        (json!({"modules_to_save": ["lm_head"]}), "`modules_to_save`"),
        (json!({"alpha_pattern": {"q_proj": 3}}), "`alpha_pattern`"),
        (json!({"init_lora_weights": "pissa"}), "a changed base"),
        (json!({"peft_type": "IA3"}), "only LoRA adapters"),
        (json!({"r": 5}), "not of the rank"),
        (json!({"lora_alpha": 0}), "`lora_alpha`"),
    ] {
        let opened = open_edited(|folder| edit_json(&folder.join("adapter_config.json"), changes));
        assert_contains(&opened.unwrap_err(), cause);
    }
    let of_the_output_layer = open_with_arrays(|all| {
        for factor in ["A", "B"] {
            let array = all[&FACTOR.replace("lora_A", &format!("lora_{factor}"))].clone();
            all.insert(
                format!("base_model.model.lm_head.lora_{factor}.weight"),
                array,
            );
        }
    });
    assert_contains(
        &of_the_output_layer.unwrap_err(),
        "\"model.lm_head\", which cannot be adapted",
    );
}

#[test]
fn damage_is_named() {
    let cut_off = open_edited(|folder| {
        let bytes = fs::read(folder.join(WEIGHTS)).unwrap();
        fs::write(folder.join(WEIGHTS), &bytes[..bytes.len() - 9]).unwrap();
    });
    assert_contains(&cut_off.unwrap_err(), WEIGHTS);

    let halved = open_with_arrays(|all| drop(all.remove(FACTOR)));
    assert_contains(&halved.unwrap_err(), "only one factor");
    let diverged = open_with_arrays(|all| all.get_mut(FACTOR).unwrap().bytes[..4].fill(0xff));
    assert_contains(&diverged.unwrap_err(), "holds a NaN");
}

#[test]
fn an_adapter_of_another_model_is_refused() {
    let checkpoint = Checkpoint::open(&tiny("llama")).unwrap();
    for other in ["qwen3", "qwen3_5", "granitemoehybrid"] {
        let error = checkpoint.open_adapter(&folder(other)).unwrap_err();
        assert_contains(&error.to_string(), "made for another model");
    }
}

#[test]
fn the_digest_is_of_what_it_computes() {
    let digest = open("llama").digest;
    let for_images = FACTOR.replace("model.layers", "vision_tower.encoder.layers");
    let with_images = open_with_arrays(|all| drop(all.insert(for_images, all[FACTOR].clone())));
    assert_eq!(with_images, Ok(digest));

    let retrained = open_with_arrays(|all| all.get_mut(FACTOR).unwrap().bytes[0] ^= 1);
    assert_ne!(retrained.unwrap(), digest);
}
