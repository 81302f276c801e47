//! A loaded model, which turns a step's plan into a batch and its logits into picks.

use reflexd_compute::{Backend, Batch, ComputeError, Heads, PAGE_TOKENS, Precision};
use reflexd_step::{Capacity, Executor, Pick, StepError, StepOutput, StepPlan};

use crate::decoder::Decoder;
use crate::layers::Activations;
use crate::loader::Loader;
use crate::sampler::{Sampler, bare_pick, is_bare_draw};
use crate::{Checkpoint, Config, LoadError, Quantization};

/// Rows of logits are large, so they are computed for only this fraction of a step at a time, and for so many at most.
const LOGIT_SHARE: usize = 8;
const MAX_LOGIT_ROWS: usize = 128;

fn logit_rows(step_tokens: usize) -> usize {
    step_tokens.div_ceil(LOGIT_SHARE).min(MAX_LOGIT_ROWS)
}

#[derive(Clone, Copy, Debug)]
pub struct ModelOptions {
    pub quantization: Quantization,
    pub kv_pages: usize,
    /// The most tokens that one step may compute.
    pub step_tokens: usize,
}

pub struct Model<B: Backend> {
    backend: B,
    decoder: Decoder<B>,
    layers: Vec<Heads>,
    pool: B::KvPool,
    capacity: Capacity,
    activations: Activations<B>,
    picked_hidden: B::Buffer,
    logits: B::Buffer,
    logit_rows: usize,
    sampler: Sampler,
    batch: Batch,
    tokens: Vec<u32>,
    /// The rows of the batch that yield a pick.
    picked_rows: Vec<u32>,
}

impl<B: Backend> Model<B> {
    pub fn load(mut backend: B, checkpoint: &Checkpoint, options: ModelOptions) -> Result<Self, LoadError> {
        let ModelOptions { quantization, kv_pages, step_tokens } = options;
        let config = &checkpoint.config;
        let logit_rows = logit_rows(step_tokens);
        Ok(Self {
            // First, so that a shape which the back end refuses does not wait for the weights.
            pool: backend.kv_pool(&config.layers, kv_pages)?,
            layers: config.layers.clone(),
            decoder: Decoder::load(&mut Loader { backend: &mut backend, checkpoint, quantization })?,
            capacity: Capacity { pages: kv_pages, page_tokens: PAGE_TOKENS, step_tokens },
            activations: Activations::new(&mut backend, config, step_tokens)?,
            picked_hidden: backend.buffer(logit_rows, config.hidden, Precision::Half)?,
            logits: backend.buffer(logit_rows, config.vocabulary, Precision::Full)?,
            logit_rows,
            sampler: Sampler::default(),
            batch: Batch::default(),
            tokens: Vec::new(),
            picked_rows: Vec::new(),
            backend,
        })
    }

    /// About what `load` takes on a GPU besides the weights and the KV pool.
    pub fn activation_bytes(config: &Config, step_tokens: usize) -> usize {
        step_tokens * Activations::<B>::row_bytes(config)
            + logit_rows(step_tokens) * config.vocabulary * size_of::<f32>()
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// Replaces the KV pool, for a device whose free memory is known only once the model is on it.
    pub fn with_kv_pages(mut self, pages: usize) -> Result<Self, ComputeError> {
        self.pool = self.backend.kv_pool(&self.layers, pages)?;
        self.capacity.pages = pages;
        Ok(self)
    }

    fn lay_out(&mut self, plan: &StepPlan<'_>) {
        self.batch.clear();
        self.tokens.clear();
        self.picked_rows.clear();
        for span in &plan.spans {
            let first_row = self.batch.rows();
            self.picked_rows
                .extend(span.picks.clone().map(|position| (first_row + position - span.positions.start) as u32));
            self.tokens.extend(span.tokens[span.positions.clone()].iter().map(|token| token.0));
            self.batch.push(span.positions.clone(), span.pages.iter().map(|page| page.0));
        }
    }
}

/// Every token in a plan must be in the model's vocabulary.
impl<B: Backend> Executor for Model<B> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        self.lay_out(plan);
        let backend = &mut self.backend;
        for copy in plan.copies {
            backend.copy_page(&mut self.pool, copy.from.0, copy.to.0);
        }
        self.decoder.forward(backend, &self.tokens, &self.batch, &mut self.pool, &mut self.activations);

        let mut wanted = plan.spans.iter().flat_map(|span| span.picks.clone().map(move |position| (span, position)));
        let failed = |error: ComputeError| StepError(error.to_string());
        // `None` stands for a token that the back end is drawing.
        let mut picks = Vec::with_capacity(self.picked_rows.len());
        for rows in self.picked_rows.chunks(self.logit_rows) {
            backend.gather(&self.activations.normed, rows, &mut self.picked_hidden);
            self.decoder.logits(backend, &self.picked_hidden, &mut self.logits);
            let mut draws = Vec::new();
            for (row, (span, position)) in wanted.by_ref().take(rows.len()).enumerate() {
                picks.push(if is_bare_draw(span, position) {
                    draws.push(self.sampler.next_draw(span, row));
                    None
                } else {
                    let mut pick = self.sampler.pick(backend.read(&self.logits, row).map_err(failed)?, span, position);
                    if let Ok(Pick { logprobs: Some(scores), .. }) = &mut pick
                        && !scores.labels.is_empty()
                    {
                        scores.hidden = backend.read(&self.picked_hidden, row).map_err(failed)?.to_vec();
                    }
                    Some(pick)
                });
            }
            backend.draw(&mut self.logits, &draws);
        }
        let mut drawn = backend.finish().map_err(failed)?.into_iter();
        let picks = picks.into_iter().map(|pick| pick.unwrap_or_else(|| bare_pick(drawn.next().flatten())));
        Ok(StepOutput { picks: picks.collect() })
    }
}
