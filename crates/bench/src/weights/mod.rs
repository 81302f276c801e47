//! `reflexd bench weights`: writes a Llama checkpoint of a named shape, with random weights and a
//! made-up vocabulary.

mod shapes;
mod tokenizer;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use safetensors::{Dtype, View};

use self::shapes::{Config, Shape};

const BF16_ONE: [u8; 2] = [0x80, 0x3f];

/// The sign's place in the high byte of a bf16.
const SIGN_BIT: u8 = 0x80;

/// The rest of that byte, for a magnitude from 1/128 to 1/32.
const SMALL_EXPONENT: u8 = 0x3c;

#[derive(Args)]
pub struct Options {
    shape: Shape,

    /// A new or empty folder
    folder: PathBuf,
}

impl Options {
    pub fn write(self) -> anyhow::Result<()> {
        write_checkpoint(&self.shape.config(), &self.folder)
            .with_context(|| self.folder.display().to_string())?;
        tracing::info!("wrote random weights to {}", self.folder.display());
        Ok(())
    }
}

fn write_checkpoint(config: &Config, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let is_empty = folder.read_dir()?.next().is_none();
    ensure!(is_empty, "the folder is not empty");

    let tensors = config
        .tensor_shapes()
        .into_iter()
        .zip(0..)
        .map(|((name, shape), seed)| (name, RandomTensor { shape, seed }));
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    safetensors::serialize_to_file(tensors, Some(metadata), &folder.join("model.safetensors"))?;

    let json_files = [
        (
            "tokenizer.json",
            tokenizer::tokenizer_json(config.vocabulary),
        ),
        ("tokenizer_config.json", tokenizer::config_json()),
        ("config.json", config.to_json()),
    ];
    for (name, json) in json_files {
        fs::write(folder.join(name), json.to_string())?;
    }
    Ok(())
}

/// A tensor whose data is made only as it is written, so that no model has to fit in memory.
struct RandomTensor {
    shape: Vec<usize>,
    seed: u64,
}

impl View for RandomTensor {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        // The only vectors are the weights of norms.
        if let [length] = self.shape[..] {
            return BF16_ONE.repeat(length).into();
        }

        // Matrices get random signs and mantissas, since a GPU multiplies zeros faster.
        let mut bytes = vec![0; self.data_len()];
        fastrand::Rng::with_seed(self.seed).fill(&mut bytes);
        let (values, _) = bytes.as_chunks_mut::<2>();
        for [_, high] in values {
            *high = (*high & SIGN_BIT) | SMALL_EXPONENT;
        }
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.shape.iter().product::<usize>()
    }
}
