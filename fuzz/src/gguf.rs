//! A GGUF file opens, or is refused with an error that names it. An input is the file's header, and
//! zeros stand in for the tensors.

use std::fmt::Display;
use std::fs;
use std::io::Write;

use reflexd_chat::ChatProcessor;
use reflexd_checkpoint::gguf;
use reflexd_model::Checkpoint;

use crate::fixtures::tiny_model;

const FILE_BYTES: u64 = 1 << 20;

/// This is more than the header of any seed takes.
const HEADER_BYTES: usize = 20 << 10;

const SEED_FILES: [&str; 6] = [
    "llama/model-BF16.gguf",
    "qwen3_moe/model-BF16.gguf",
    "qwen3_5_moe/model-BF16.gguf",
    "gemma4_moe/model-BF16.gguf",
    "vocabularies/llama.gguf",
    "vocabularies/tekken.gguf",
];

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for name in SEED_FILES {
        let mut bytes = fs::read(tiny_model(name)).unwrap();
        bytes.truncate(HEADER_BYTES);
        seeds.push(bytes);
    }
    seeds
}

/// Returns whether the file has a model or a vocabulary.
pub(crate) fn check(header: &[u8]) -> bool {
    let mut file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    file.write_all(header).unwrap();
    file.as_file().set_len(FILE_BYTES).unwrap();

    let Some(metadata) = opened(gguf::read_metadata(file.path())) else {
        return false;
    };
    let model = opened(Checkpoint::open(file.path()));
    let vocabulary = opened(ChatProcessor::from_gguf(file.path(), &metadata, None));
    model.is_some() || vocabulary.is_some()
}

/// Returns what was opened, or checks that the error names the file.
fn opened<T>(outcome: Result<T, impl Display>) -> Option<T> {
    if let Err(error) = &outcome {
        assert!(error.to_string().contains(".gguf"), "{error}");
    }
    outcome.ok()
}
