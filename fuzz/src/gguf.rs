//! A GGUF file opens, or is refused by name. An input is its header, and zeros stand in for the tensors.

use std::fs;
use std::io::Write;

use reflexd_chat::Prompter;
use reflexd_checkpoint::gguf;
use reflexd_model::Checkpoint;

use crate::tiny;

const FILE_BYTES: u64 = 1 << 20;

/// More than any seed's header.
const HEADER_BYTES: usize = 20 << 10;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let models = ["llama", "qwen3_moe", "qwen3_5_moe", "gemma4_moe"]
        .map(|name| format!("{name}/model-BF16.gguf"));
    let vocabularies = ["llama", "tekken"].map(|name| format!("vocabularies/{name}.gguf"));
    let header = |name: &String| {
        fs::read(tiny(name))
            .unwrap()
            .into_iter()
            .take(HEADER_BYTES)
            .collect()
    };
    models.iter().chain(&vocabularies).map(header).collect()
}

pub(crate) fn check(header: &[u8]) -> bool {
    let mut file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    file.write_all(header)
        .and_then(|()| file.as_file().set_len(FILE_BYTES))
        .unwrap();
    let names_the_file = |error: &dyn ToString| {
        assert!(error.to_string().contains(".gguf"), "{}", error.to_string())
    };
    let Ok(metadata) = gguf::read_metadata(file.path()).inspect_err(|error| names_the_file(error))
    else {
        return false;
    };
    let has_a_model = Checkpoint::open(file.path())
        .inspect_err(|error| names_the_file(error))
        .is_ok();
    let has_a_vocabulary = Prompter::from_gguf(file.path(), &metadata, None)
        .inspect_err(|error| names_the_file(error))
        .is_ok();
    has_a_model || has_a_vocabulary
}
