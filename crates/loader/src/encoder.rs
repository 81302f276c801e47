//! Loads a sentence encoder onto the CPU.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, bail};
use reflexd_chat::files::TOKENIZER;
use reflexd_compute::Cpu;
use reflexd_encoder::SentenceEncoder;

use crate::device::{default_threads, open_cpu};
use crate::fingerprint;
use crate::options::LoadOptions;
use crate::tokenizer::without_panic;

/// An encoder's matrix products are too small to keep more threads busy.
const MAX_THREADS: usize = 4;

pub struct LoadedEncoder {
    pub encoder: SentenceEncoder,
    pub fingerprint: String,
}

pub fn load_encoder(options: &LoadOptions, folder: &Path) -> anyhow::Result<LoadedEncoder> {
    // It gets half of the threads, since the judge may be computing at the same time.
    let half = options.threads.unwrap_or_else(default_threads).get() / 2;
    let threads = NonZeroUsize::new(half.min(MAX_THREADS)).unwrap_or(NonZeroUsize::MIN);
    let cpu = open_cpu(threads)?;

    let encoder =
        without_panic(|| load_and_try(cpu, folder)).context("its files do not work")??;
    Ok(LoadedEncoder {
        encoder,
        fingerprint: fingerprint::of_encoder(options, folder)?,
    })
}

fn load_and_try(cpu: Cpu, folder: &Path) -> anyhow::Result<SentenceEncoder> {
    let encoder = SentenceEncoder::load(cpu, folder, &folder.join(TOKENIZER))?;
    if let Err(cause) = encoder.encode("A trial.") {
        bail!("it does not work: {cause}");
    }
    Ok(encoder)
}
