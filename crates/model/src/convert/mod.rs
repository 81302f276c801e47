//! Turns a checkpoint of the Llama family into one of Memory Attention, by watching it read some text.

mod fit;
mod observations;
mod write;

use std::path::Path;

use reflexd_compute::{Cpu, Heads, PAGE_TOKENS};
use reflexd_step::{Executor, PageId, Sampling, Span, StepError, StepOutput, StepPlan, Token};

use self::fit::{Fitter, LayerFit};
use self::observations::Observations;
use crate::architectures::{Body, llama};
use crate::config::Architecture;
use crate::{
    CacheSize, Checkpoint, LoadError, Model, ModelOptions, Placement, Quantization, files,
};

/// The most tokens in a passage.
pub const PASSAGE_TOKENS: usize = 512;

const PAGES: usize = PASSAGE_TOKENS / PAGE_TOKENS;

/// A model that takes one passage at a time. Every token must be in its vocabulary.
pub struct Reader(Model<Cpu>);

pub struct Converter<'a> {
    checkpoint: &'a Checkpoint,
    pub reader: Reader,
    observations: Observations,
}

/// What a conversion has written.
pub struct Converted {
    pub layers: Vec<usize>,
    /// What it uses beyond the published layout.
    pub extensions: Vec<&'static str>,
}

/// Those of every layer of a checkpoint that can be converted.
fn heads(checkpoint: &Checkpoint) -> Heads {
    checkpoint.config.cached_layers()[0]
}

/// Calls `run` with a step that computes the whole passage, and scores all but its first token if `scores`.
fn with_plan<T>(tokens: &[Token], scores: bool, run: impl FnOnce(&StepPlan<'_>) -> T) -> T {
    let pages: Vec<PageId> = (0..PAGES as u32).map(PageId).collect();
    let span = Span {
        tokens,
        known: tokens.len(),
        prompt_len: tokens.len(),
        distinct: &[],
        positions: 0..tokens.len(),
        picks: 0..if scores { tokens.len() - 1 } else { 0 },
        draws_next: false,
        pages: &pages,
        window_pages: &[],
        state: None,
        sampling: &Sampling {
            logprobs: Some(0),
            ..Sampling::default()
        },
        allowed: &[],
    };
    run(&StepPlan {
        copies: &[],
        window_copies: &[],
        spans: vec![span],
        upcoming: Vec::new(),
    })
}

impl Reader {
    pub fn load(cpu: Cpu, checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let (quantization, tables) = (Quantization::None, Placement::File.into());
        Model::load(
            cpu,
            checkpoint,
            ModelOptions {
                quantization,
                tables,
                cache: CacheSize {
                    pages: PAGES,
                    side: 0,
                },
                step_tokens: PASSAGE_TOKENS,
            },
        )
        .map(Self)
    }

    /// The log-probability of each token after the first.
    pub fn score(&mut self, passage: &[Token]) -> Result<Vec<f32>, StepError> {
        let StepOutput { picks, spans } = with_plan(passage, true, |plan| self.0.run(plan))?;
        spans.into_iter().collect::<Result<(), _>>()?;
        picks
            .into_iter()
            .map(|pick| Ok(pick?.logprobs.map_or(f32::NAN, |logprobs| logprobs.picked)))
            .collect()
    }
}

impl<'a> Converter<'a> {
    /// About the most memory that it takes, for a text with so many distinct tokens.
    pub fn bytes_needed(cpu: &Cpu, checkpoint: &Checkpoint, distinct_tokens: usize) -> usize {
        let config = &checkpoint.config;
        let key_bytes = config
            .cached_layers()
            .iter()
            .map(Heads::kv_width)
            .sum::<usize>()
            * size_of::<f32>();
        let reading = checkpoint.weight_bytes(cpu, Quantization::None);
        let fitting = (8 * config.vocabulary + 24 * distinct_tokens) * config.hidden
            + distinct_tokens * key_bytes;
        reading.max(fitting) + 2 * distinct_tokens * key_bytes
    }

    /// Refuses what cannot be converted.
    pub fn check(checkpoint: &Checkpoint) -> Result<(), LoadError> {
        let (config, refuse) = (&checkpoint.config, |why| {
            LoadError::file(&checkpoint.path.join(files::CONFIG), why)
        });
        if checkpoint.metadata.is_some() {
            Err(LoadError::file(
                &checkpoint.path,
                "only safetensors can be converted, not GGUF",
            ))
        } else if config.architecture != Architecture::Llama || config.experts.is_some() {
            Err(refuse(
                "only llama, mistral, qwen2 and qwen3 can be converted",
            ))
        } else if config
            .cached_layers()
            .iter()
            .any(|&own| own != heads(checkpoint))
        {
            Err(refuse(
                "only some of its layers have a sliding window, and Memory Attention has one for all",
            ))
        } else {
            Ok(())
        }
    }

    pub fn new(cpu: Cpu, checkpoint: &'a Checkpoint) -> Result<Self, LoadError> {
        Self::check(checkpoint)?;
        let observations = Observations::new(heads(checkpoint), checkpoint.config.layers.len());
        Ok(Self {
            checkpoint,
            reader: Reader::load(cpu, checkpoint)?,
            observations,
        })
    }

    pub fn observe(&mut self, passage: &[Token]) {
        let places = self.observations.count(passage);
        with_plan(passage, false, |plan| {
            let (decoder, mut pass) = self.reader.0.begin(plan, &[]);
            decoder.embed(&mut pass);
            if let Body::Llama(blocks) = &decoder.body {
                llama::forward(blocks, &mut pass, |layer, qkv| {
                    self.observations.add(layer, &places, |row| qkv.row(row))
                });
            }
        });
    }

    /// Writes the weights and then `config.json`, with the `count` layers converted that fit best. `advance` is called twice for
    /// each layer of the model.
    pub fn write(
        self,
        count: usize,
        folder: &Path,
        advance: &dyn Fn(),
    ) -> Result<Converted, LoadError> {
        let Self {
            checkpoint,
            reader,
            observations,
        } = self;
        drop(reader);
        let fitter = Fitter::new(checkpoint, &observations)?;
        let fit = |layer| fitter.fit(layer).inspect(|_| advance());
        let mut fits: Vec<LayerFit> = (0..checkpoint.config.layers.len())
            .map(fit)
            .collect::<Result<_, _>>()?;
        fits.sort_by(|a, b| a.unexplained.total_cmp(&b.unexplained));
        fits.truncate(count);
        fits.sort_by_key(|fit| fit.layer);
        write::weights(
            checkpoint,
            &fitter,
            &fits,
            &folder.join(files::WEIGHTS),
            advance,
        )?;
        let layers: Vec<usize> = fits.iter().map(|fit| fit.layer).collect();
        Ok(Converted {
            extensions: write::config(checkpoint, &layers, &folder.join(files::CONFIG))?,
            layers,
        })
    }
}
