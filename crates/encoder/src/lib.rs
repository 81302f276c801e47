//! Turns a text into one vector, as `sentence-transformers` does with a BERT model and mean pooling.

mod bert;
mod error;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use ndarray::Axis;
use reflexd_checkpoint::FileError;
use reflexd_compute::Cpu;
use tokenizers::{Tokenizer, TruncationParams};

use self::bert::{Bert, Config};
pub use self::error::LoadError;

/// The length that all-MiniLM-L6-v2 is meant for.
const MAX_TOKENS: usize = 256;

/// Enough to fill those tokens, so that a long text is not tokenized in vain.
const MAX_BYTES: usize = 16 * MAX_TOKENS;

pub struct SentenceEncoder {
    model: Mutex<Bert>,
    tokenizer: Tokenizer,
}

pub struct Embedding {
    /// Of length one.
    pub vector: Vec<f32>,
    /// The text goes on past what was read.
    pub is_cut: bool,
}

impl SentenceEncoder {
    /// Needs only `config.json`.
    pub fn check(folder: &Path) -> Result<(), FileError> {
        Config::read(folder).map(drop)
    }

    pub fn load(cpu: Cpu, folder: &Path, tokenizer: &Path) -> Result<Self, LoadError> {
        let model = Bert::load(cpu, folder, MAX_TOKENS)?;
        let truncation = TruncationParams {
            max_length: model.max_tokens,
            ..TruncationParams::default()
        };
        let load_tokenizer = || -> tokenizers::Result<Tokenizer> {
            let mut loaded = Tokenizer::from_file(tokenizer)?;
            loaded
                .with_padding(None)
                .with_truncation(Some(truncation))?;
            Ok(loaded)
        };
        Ok(Self {
            tokenizer: load_tokenizer().map_err(|error| FileError::new(tokenizer, error))?,
            model: model.into(),
        })
    }

    /// Reads only the start of a long text. This blocks, and takes one text at a time.
    pub fn encode(&self, text: &str) -> Result<Embedding, String> {
        let start = &text[..text.floor_char_boundary(MAX_BYTES)];
        let tokens = self
            .tokenizer
            .encode_fast(start, true)
            .map_err(|error| error.to_string())?;
        let states = self
            .model
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .forward(tokens.get_ids());
        let sum = states
            .ok_or("its tokenizer does not fit its model")?
            .sum_axis(Axis(0));
        let vector = (&sum / sum.dot(&sum).sqrt()).to_vec();
        if !vector.iter().all(|x| x.is_finite()) {
            return Err("its output is not finite".into());
        }
        Ok(Embedding {
            vector,
            is_cut: start.len() < text.len() || !tokens.get_overflowing().is_empty(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::num::NonZeroUsize;
    use std::path::Path;

    use reflexd_compute::{Cpu, InstructionSet};

    use super::SentenceEncoder;
    use reflexd_checkpoint::files::read_json;

    #[test]
    fn vectors_are_those_of_transformers() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/tiny/bert");
        let cpu = Cpu::new(NonZeroUsize::MIN, InstructionSet::best()).unwrap();
        let encoder = SentenceEncoder::load(cpu, &folder, &folder.join("tokenizer.json")).unwrap();
        let expected: HashMap<String, Vec<f32>> = read_json(&folder.join("expected.json")).unwrap();
        assert_eq!(expected.len(), 3);
        for (text, theirs) in expected {
            let ours = encoder.encode(&text).unwrap().vector;
            assert!(
                ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-3),
                "{text}"
            );
        }
        assert_eq!(
            [10, 1000].map(|words| encoder.encode(&"a ".repeat(words)).unwrap().is_cut),
            [false, true]
        );
    }
}
