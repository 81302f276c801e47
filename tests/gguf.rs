//! GGUF files that llama.cpp's tools made: their numbers, their tokenizers, and what damage does to them.

use std::fs;
use std::num::NonZeroUsize;

use reflexd_chat::{Prompt, Prompter};
use reflexd_checkpoint::gguf;
use reflexd_compute::{Cpu, InstructionSet, Reference};
use reflexd_model::{Checkpoint, Model, ModelOptions, Placement, Quantization};
use reflexd_step::Token;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::accuracy::{assert_within, cpu, logprobs};
use crate::support::{
    ALL_TYPES, Expected, InProcess, Server, bits, copy_of, failure, options, scoring, serve, tiny,
};

/// Each is beside the checkpoint that it was converted from.
const TWINS: [&str; 10] = [
    "llama/model-BF16.gguf",
    "qwen2/model-F32.gguf",
    "qwen3/model-BF16.gguf",
    "qwen3_moe/model-BF16.gguf",
    "qwen3_5/model-BF16.gguf",
    "qwen3_5_moe/model-BF16.gguf",
    "gemma4/model-BF16.gguf",
    "gemma4_moe/model-BF16.gguf",
    "smollm3/model-BF16.gguf",
    "granitemoehybrid/model-BF16.gguf",
];

#[test]
fn a_converted_file_matches_its_safetensors_twin() {
    for file in TWINS {
        let [own, twin] = [file, file.split('/').next().unwrap()]
            .map(|model| logprobs(cpu(InstructionSet::best()), model, Quantization::None));
        // The file does not record this Qwen2's window of 300 tokens.
        let len = if file.starts_with("qwen2") {
            5 * 300
        } else {
            own.len()
        };
        assert_within(0.01, &own[..len], &twin[..len], file);
    }
}

#[test]
fn a_split_file_with_every_type_matches_transformers() {
    let expected = Expected::of(ALL_TYPES).logprobs();
    assert_within(
        0.02,
        &logprobs(Reference::default(), ALL_TYPES, Quantization::None),
        &expected,
        "the reference",
    );
    for isa in [
        InstructionSet::best(),
        InstructionSet::best().narrow(),
        InstructionSet::PORTABLE,
    ] {
        assert_within(
            0.02,
            &logprobs(cpu(isa), ALL_TYPES, Quantization::None),
            &expected,
            &isa.to_string(),
        );
    }
}

#[test]
fn a_quantized_table_gives_the_same_bits_wherever_it_is() {
    let [device, host, file] =
        [Placement::Device, Placement::Host, Placement::File].map(|placement| {
            let options = ModelOptions {
                tables: placement.into(),
                ..options(8, 64)
            };
            bits(
                InProcess::new(cpu(InstructionSet::best()), ALL_TYPES, options)
                    .run(&[scoring(&[5, 420, 0, 77], 5)])
                    .0,
            )
        });
    assert!(device.len() == 5 && device == host && host == file);
}

#[test]
fn a_file_alone_is_enough_to_chat() {
    let folder = TempDir::new().unwrap();
    fs::copy(tiny(TWINS[5]), folder.path().join("alone.gguf")).unwrap();
    assert!(failure(&mut serve(folder.path(), &[])).contains("to serve a GGUF file, name it"));
    for (file, source) in [
        (folder.path().join("alone.gguf"), TWINS[5]),
        (
            tiny("ggml_types/model-MIXED-00002-of-00003.gguf"),
            ALL_TYPES,
        ),
    ] {
        let (expected, server) = (Expected::of(source), Server::start(&mut serve(file, &[])));
        let reply =
            server.chat(json!({"messages": expected.messages, "max_tokens": 24, "temperature": 0}));
        assert_eq!(
            reply["choices"][0]["message"]["content"],
            expected.reply_text
        );
        assert_eq!(reply["usage"]["prompt_tokens"], expected.prompt.len());
        assert!(
            server
                .log
                .lines()
                .next()
                .unwrap()
                .contains("of weights, with room for"),
            "{}",
            server.log
        );
    }
}

#[test]
fn each_kind_of_vocabulary_tokenizes_as_in_llama_cpp() {
    let expected: Value =
        serde_json::from_slice(&fs::read(tiny("vocabularies/expected.json")).unwrap()).unwrap();
    let (text, files) = (
        expected["text"].as_str().unwrap(),
        expected["tokens"].as_object().unwrap(),
    );
    assert_eq!(files.len(), 8);
    for (name, ids) in files {
        let path = tiny("vocabularies").join(name);
        let prompter =
            Prompter::from_gguf(&path, &gguf::read_metadata(&path).unwrap(), None).unwrap();
        let tokens = prompter.encode(&Prompt::Text(text.into()), 1000).unwrap();
        assert_eq!(
            &json!(tokens.iter().map(|&Token(id)| id).collect::<Vec<_>>()),
            ids,
            "{name}"
        );
        assert!(
            prompter
                .tokenizer()
                .decode(&tokens)
                .contains(&text[..text.find("<s>").unwrap()]),
            "{name}"
        );
    }
}

/// Overwrites the bytes that start `skip` after the end of `marker`.
fn patched(file: &str, marker: &str, skip: usize, bytes: &[u8]) -> Vec<u8> {
    let mut whole = fs::read(tiny(file)).unwrap();
    let start = whole
        .windows(marker.len())
        .position(|window| window == marker.as_bytes())
        .unwrap()
        + marker.len()
        + skip;
    whole[start..start + bytes.len()].copy_from_slice(bytes);
    whole
}

#[test]
fn what_is_damaged_or_unsupported_is_refused_by_name() {
    let (file, huge) = (TWINS[2], &(1_u64 << 60).to_le_bytes());
    let whole = fs::read(tiny(file)).unwrap();
    // A tensor's name is followed by its rank in four bytes, eight for each dimension, four for its type, and its offset.
    let cases = [
        (whole[..whole.len() - 100].to_vec(), "is cut off"),
        (whole[..2000].to_vec(), "is cut off"),
        (Vec::new(), "is cut off"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "git lfs pull",
        ),
        (patched(file, "GGUF", 0, &[9]), "version 9"),
        (patched(file, "GGUF", 4, huge), "tensors"),
        (patched(file, "GGUF", 20, huge), "impossibly long"),
        (patched(file, "tokenizer.ggml.tokens", 8, huge), "values"),
        (
            patched(file, "general.architecture", 12, b"mamba"),
            "the architecture \"mamba\" is not supported",
        ),
        (
            patched(file, "tokenizer.ggml.pre", 12, b"bloom"),
            "the pre-tokenizer \"bloom\" is not supported",
        ),
        (
            patched(file, "qwen3.embedding_", 0, b"X"),
            "no `qwen3.embedding_length`",
        ),
        (
            patched(file, "blk.1.ffn_up.weight", 20, &[39]),
            "blk.1.ffn_up.weight has the type MXFP4",
        ),
        (
            patched(file, "blk.1.ffn_up.weight", 20, &[16]),
            "IQ2_XXS, which is not supported",
        ),
        (
            patched(file, "blk.1.ffn_up.weight", 20, &[12]),
            "not whole blocks",
        ),
        (patched(file, "blk.1.ffn_up.weight", 12, huge), "impossible"),
        (
            patched(file, "blk.1.ffn_up.weight", 24, &[0; 8]),
            "impossible",
        ),
        (patched(file, "blk.1.ffn_", 0, b"X"), "is not supported"),
        (
            [&whole[..whole.len() - 5000], &[0xff; 5000]].concat(),
            "NaN",
        ),
    ];
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        let line = failure(&mut serve(&path, &[]));
        assert!(
            line.contains(cause) && line.contains("model.gguf"),
            "{line} does not say {cause}"
        );
    }
    assert!(
        failure(&mut serve("missing/model.gguf", &[]))
            .contains("there is no file missing/model.gguf")
    );
}

#[test]
fn a_split_file_needs_each_part_under_its_own_name() {
    let folder = copy_of("ggml_types");
    let part = |number: u8| {
        folder
            .path()
            .join(format!("model-MIXED-0000{number}-of-00003.gguf"))
    };
    fs::remove_file(part(2)).unwrap();
    assert!(
        failure(&mut serve(part(1), &[])).contains("00002-of-00003.gguf: this part is missing")
    );
    fs::copy(part(3), part(2)).unwrap();
    assert!(failure(&mut serve(part(1), &[])).contains("this is not part 2"));
    fs::rename(part(1), folder.path().join("model.gguf")).unwrap();
    assert!(
        failure(&mut serve(folder.path().join("model.gguf"), &[])).contains("it is one of 3 parts")
    );
}

/// Sets each number of the metadata in turn to a few odd values, and then random bytes of the header.
#[test]
fn no_damage_to_a_header_causes_a_panic() {
    let (folder, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let path = folder.path().join("model.gguf");
    for file in [TWINS[0], TWINS[5], TWINS[7]] {
        let metadata = gguf::read_metadata(&tiny(file)).unwrap();
        let keys = metadata
            .iter()
            .filter(|(_, value)| value.is_number())
            .map(|(key, _)| key);
        let numbers = keys.flat_map(|key| {
            [0, 1, 3, u32::MAX].map(|number| patched(file, key, 4, &number.to_le_bytes()))
        });
        let scrambled = (0..150).map(|_| {
            patched(
                file,
                ["GGUF", "tokenizer.ggml.eos_token_id"][rng.usize(..2)],
                rng.usize(..1500),
                &[rng.u8(..)],
            )
        });
        let serves = |bytes: Vec<u8>| {
            fs::write(&path, bytes).unwrap();
            let cpu = || Cpu::new(NonZeroUsize::MIN, InstructionSet::best()).unwrap();
            let loads = Checkpoint::open(&path)
                .is_ok_and(|checkpoint| Model::load(cpu(), &checkpoint, options(4, 8)).is_ok());
            loads
                && InProcess::new(cpu(), &path, options(4, 8))
                    .run(&[scoring(&[0], 2)])
                    .1
                    > 0
        };
        let outcomes: Vec<bool> = numbers.chain(scrambled).map(serves).collect();
        assert!(outcomes.contains(&true) && outcomes.contains(&false));
    }
}
