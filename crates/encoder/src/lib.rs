//! Turns a text into one vector, as `sentence-transformers` does with a BERT model and mean
//! pooling.
//!
//! Internal to reflexd. Its interface may change in any release.

mod bert;
mod config;
mod error;
mod layers;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use ndarray::{Array2, Axis};
use reflexd_checkpoint::FileError;
use reflexd_compute::Cpu;
use tokenizers::{Tokenizer, TruncationParams};

use self::bert::Bert;
use self::config::Config;
pub use self::error::LoadError;

/// This is the length that all-MiniLM-L6-v2 is meant for.
const MAX_TOKENS: usize = 256;

/// This much text is enough to fill those tokens, so the rest of a long one is not tokenized.
const MAX_BYTES: usize = 16 * MAX_TOKENS;

pub struct SentenceEncoder {
    model: Mutex<Bert>,
    tokenizer: Tokenizer,
}

pub struct Embedding {
    /// The vector is normalized to a length of one.
    pub vector: Vec<f32>,
    /// Whether the text goes on past what was read.
    pub is_truncated: bool,
}

impl SentenceEncoder {
    /// Checks that a model is of a supported kind. This needs only its `config.json`.
    pub fn check(folder: &Path) -> Result<(), FileError> {
        Config::read(folder)?;
        Ok(())
    }

    pub fn load(cpu: Cpu, folder: &Path, tokenizer_file: &Path) -> Result<Self, LoadError> {
        let model = Bert::load(cpu, folder, MAX_TOKENS)?;
        let tokenizer = load_tokenizer(tokenizer_file, model.max_tokens)
            .map_err(|error| FileError::new(tokenizer_file, error))?;
        Ok(Self {
            model: Mutex::new(model),
            tokenizer,
        })
    }

    /// Embeds a text, or only the start of a long one. This blocks, and takes one text at a time.
    pub fn encode(&self, text: &str) -> Result<Embedding, String> {
        let start = &text[..text.floor_char_boundary(MAX_BYTES)];
        let encoding = self
            .tokenizer
            .encode_fast(start, true)
            .map_err(|error| error.to_string())?;
        let Some(hidden_states) = self.forward(encoding.get_ids()) else {
            return Err("its tokenizer does not fit its model".into());
        };

        // Once it is normalized, the sum of the states is the same as their mean.
        let sum = hidden_states.sum_axis(Axis(0));
        let norm = sum.dot(&sum).sqrt();
        let vector = (sum / norm).to_vec();
        if !vector.iter().all(|x| x.is_finite()) {
            return Err("its output is not finite".into());
        }

        let is_truncated = start.len() < text.len() || !encoding.get_overflowing().is_empty();
        Ok(Embedding {
            vector,
            is_truncated,
        })
    }

    fn forward(&self, tokens: &[u32]) -> Option<Array2<f32>> {
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        model.forward(tokens)
    }
}

fn load_tokenizer(file: &Path, max_tokens: usize) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(file)?;
    tokenizer.with_padding(None);
    tokenizer.with_truncation(Some(TruncationParams {
        max_length: max_tokens,
        ..TruncationParams::default()
    }))?;
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::num::NonZeroUsize;
    use std::path::{Path, PathBuf};

    use reflexd_checkpoint::files::read_json;
    use reflexd_compute::{Cpu, InstructionSet};

    use super::SentenceEncoder;

    fn tiny_bert_folder() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/tiny/bert")
    }

    fn tiny_encoder() -> SentenceEncoder {
        let folder = tiny_bert_folder();
        let cpu = Cpu::new(NonZeroUsize::MIN, InstructionSet::best()).unwrap();
        SentenceEncoder::load(cpu, &folder, &folder.join("tokenizer.json")).unwrap()
    }

    #[test]
    fn vectors_are_those_of_transformers() {
        let encoder = tiny_encoder();
        let references: HashMap<String, Vec<f32>> =
            read_json(&tiny_bert_folder().join("expected.json")).unwrap();
        assert_eq!(references.len(), 3);

        for (text, reference) in references {
            let vector = encoder.encode(&text).unwrap().vector;
            assert_eq!(vector.len(), reference.len(), "{text}");
            for (actual, expected) in vector.iter().zip(reference) {
                assert!((actual - expected).abs() < 1e-3, "{text}");
            }
        }
    }

    #[test]
    fn only_a_long_text_is_cut() {
        let encoder = tiny_encoder();
        assert!(!encoder.encode(&"a ".repeat(10)).unwrap().is_truncated);
        assert!(encoder.encode(&"a ".repeat(1000)).unwrap().is_truncated);
    }
}
