//! A loaded model, which turns a step's plan into a batch and its logits into picks.

use std::sync::Arc;

use reflexd_compute::{Backend, Batch, ComputeError, Porter, Precision, StateSlots};
use reflexd_step::{Capacity, Executor, Pick, Span, StepError, StepOutput, StepPlan, Token};

use crate::architectures::Decoder;
use crate::layers::{Activations, Pass};
use crate::loader::Loader;
use crate::pools::Pools;
use crate::sampler::{Sampler, bare_pick, is_bare_draw};
use crate::tables::Tables;
use crate::{CacheSize, Checkpoint, Config, LoadError, Quantization, TableMetrics, TableOptions};

/// Rows of logits are large, so they are computed for only this fraction of a step at a time, and for so many at most.
const LOGIT_SHARE: usize = 8;
const MAX_LOGIT_ROWS: usize = 128;

/// A back end may pad a step to a multiple of so many rows, and each of those has its routes.
const ROW_PADDING: usize = 8;

fn logit_rows(step_tokens: usize) -> usize {
    step_tokens.div_ceil(LOGIT_SHARE).min(MAX_LOGIT_ROWS)
}

#[derive(Clone, Copy, Debug)]
pub struct ModelOptions {
    pub quantization: Quantization,
    pub tables: TableOptions,
    pub cache: CacheSize,
    /// The most tokens that one step may compute.
    pub step_tokens: usize,
}

pub struct Model<B: Backend> {
    backend: B,
    decoder: Decoder<B>,
    tables: Tables<B>,
    config: Config,
    pools: Pools<B>,
    routes: Option<B::Routes>,
    activations: Activations<B::Buffer>,
    picked_hidden: B::Buffer,
    logits: B::Buffer,
    logit_rows: usize,
    sampler: Sampler,
    batch: Batch,
    tokens: Vec<u32>,
    every_row: Vec<u32>,
    /// The rows of the batch that yield a pick.
    picked_rows: Vec<u32>,
}

impl<B: Backend> Model<B> {
    pub fn load(
        mut backend: B,
        checkpoint: &Checkpoint,
        options: ModelOptions,
    ) -> Result<Self, LoadError> {
        let ModelOptions {
            quantization,
            tables,
            cache,
            step_tokens,
        } = options;
        let config = &checkpoint.config;
        let logit_rows = logit_rows(step_tokens);
        Ok(Self {
            // First, so that a shape which the back end refuses does not wait for the weights.
            pools: Pools::new(&mut backend, config, cache, step_tokens)?,
            routes: config
                .experts
                .map(|experts| backend.routes(step_tokens, experts.count, experts.chosen))
                .transpose()?,
            config: config.clone(),
            decoder: Decoder::load(&mut Loader {
                backend: &mut backend,
                checkpoint,
                quantization,
            })?,
            tables: Tables::load(&mut backend, &checkpoint.tables, tables, step_tokens)?,
            activations: Activations::new(config, |rows, width, precision| {
                backend.buffer(
                    rows * step_tokens.next_multiple_of(ROW_PADDING),
                    width,
                    precision,
                )
            })?,
            picked_hidden: backend.buffer(logit_rows, config.hidden, Precision::Half)?,
            logits: backend.buffer(logit_rows, config.vocabulary, Precision::Full)?,
            logit_rows,
            sampler: Sampler::default(),
            batch: Batch::default(),
            tokens: Vec::new(),
            every_row: (0..step_tokens as u32).collect(),
            picked_rows: Vec::new(),
            backend,
        })
    }

    /// About what `load` takes on a GPU besides the weights and the KV pool.
    pub fn activation_bytes(config: &Config, step_tokens: usize) -> usize {
        step_tokens * Activations::row_bytes(config)
            + logit_rows(step_tokens) * config.vocabulary * size_of::<f32>()
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// For the main pool of the cache, and for its side pool.
    pub fn porters(&self) -> Result<[Box<dyn Porter>; 2], ComputeError> {
        self.pools.porters(&self.backend)
    }

    pub fn table_metrics(&self) -> Arc<TableMetrics> {
        Arc::clone(&self.tables.metrics)
    }

    /// Replaces the cache, for a device whose free memory is known only once the model is on it.
    pub fn with_cache(mut self, size: CacheSize) -> Result<Self, ComputeError> {
        self.pools = Pools::new(
            &mut self.backend,
            &self.config,
            size,
            self.pools.capacity.step_tokens,
        )?;
        Ok(self)
    }

    /// Lays the step out, and starts to fetch its rows of the tables and those of `next_tokens`.
    pub(crate) fn begin(
        &mut self,
        plan: &StepPlan<'_>,
        next_tokens: &[u32],
    ) -> (&Decoder<B>, Pass<'_, B>) {
        self.batch.clear();
        self.tokens.clear();
        self.picked_rows.clear();
        for span in &plan.spans {
            let first_row = self.batch.rows();
            self.picked_rows.extend(
                span.picks
                    .clone()
                    .map(|position| (first_row + position - span.positions.start) as u32),
            );
            self.tokens.extend(
                span.tokens[span.positions.clone()]
                    .iter()
                    .map(|token| token.0),
            );
            self.batch
                .push(span.positions.clone(), span.pages.iter().map(|page| page.0));
            if !span.window_pages.is_empty() {
                self.batch
                    .set_window_pages(span.window_pages.iter().map(|page| page.0));
            }
            span.state.inspect(|state| {
                self.batch.set_state(StateSlots {
                    from: state.from,
                    to: state.to,
                })
            });
        }
        self.tables.begin_step(&self.tokens, next_tokens);
        self.pools.make_copies(&mut self.backend, plan);
        let Self {
            backend,
            decoder,
            batch,
            tokens,
            every_row,
            tables,
            pools,
            routes,
            activations: x,
            ..
        } = self;
        (
            decoder,
            Pass {
                every_row: &every_row[..batch.rows()],
                backend,
                batch,
                tokens,
                tables,
                pools,
                routes,
                x,
            },
        )
    }

    fn pick(&mut self, plan: &StepPlan<'_>) -> Result<Vec<Result<Pick, StepError>>, ComputeError> {
        let (backend, mut wanted) = (&mut self.backend, picked_positions(plan));
        // `None` stands for a token that the back end is drawing.
        let mut picks = Vec::with_capacity(self.picked_rows.len());
        for rows in self.picked_rows.chunks(self.logit_rows) {
            backend.gather(&self.activations.normed, rows, &mut self.picked_hidden);
            self.decoder
                .logits(backend, &self.picked_hidden, &mut self.logits);
            let mut draws = Vec::new();
            for (row, (span, position)) in wanted.by_ref().take(rows.len()).enumerate() {
                picks.push(if is_bare_draw(span, position) {
                    draws.push(self.sampler.draw_after(span, position, row));
                    None
                } else {
                    let mut pick =
                        self.sampler
                            .pick(backend.read(&self.logits, row)?, span, position);
                    if let Ok(Pick {
                        logprobs: Some(scores),
                        ..
                    }) = &mut pick
                        && !scores.labels.is_empty()
                    {
                        scores.hidden = backend.read(&self.picked_hidden, row)?.to_vec();
                    }
                    Some(pick)
                });
            }
            backend.draw(&mut self.logits, &draws);
        }
        let mut drawn = backend.finish()?.into_iter();
        let picks = picks
            .into_iter()
            .map(|pick| pick.unwrap_or_else(|| bare_pick(drawn.next().flatten())));
        Ok(picks.collect())
    }

    fn step(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, ComputeError> {
        let mut next_tokens: Vec<u32> = plan
            .upcoming
            .iter()
            .copied()
            .flatten()
            .map(|token| token.0)
            .collect();
        let needs_output = picked_positions(plan).next().is_some();
        let (decoder, mut pass) = self.begin(plan, &next_tokens);
        decoder.forward(&mut pass, needs_output);
        // Drawn tokens will change the guess.
        if !plan.spans.iter().any(|span| span.draws_next) {
            self.tables.share_guess(&mut self.backend)?;
        }
        let picks = self.pick(plan)?;

        let mut rest = &picks[..];
        for span in &plan.spans {
            let own = rest.split_off(..span.picks.len()).unwrap_or_default();
            next_tokens.extend(computed_next(span, own).map(|token| token.0));
        }
        self.tables.guess(&next_tokens);
        self.tables.share_guess(&mut self.backend)?;

        let failures = self.tables.failures();
        let outcome = |span: &Span<'_>| {
            let needs = |key: u32| {
                span.tokens[span.positions.clone()]
                    .iter()
                    .any(|token| token.0 == key)
            };
            failures
                .iter()
                .find(|(key, _)| needs(*key))
                .map_or(Ok(()), |&(_, cause)| Err(StepError(cause.into())))
        };
        Ok(StepOutput {
            picks,
            spans: plan.spans.iter().map(outcome).collect(),
        })
    }
}

fn picked_positions<'a>(plan: &'a StepPlan<'_>) -> impl Iterator<Item = (&'a Span<'a>, usize)> {
    plan.spans
        .iter()
        .flat_map(|span| span.picks.clone().map(move |position| (span, position)))
}

/// The first of a span's picks that is not among its tokens already.
fn computed_next(span: &Span<'_>, picks: &[Result<Pick, StepError>]) -> Option<Token> {
    let tokens = picks
        .iter()
        .map_while(|pick| Some(pick.as_ref().ok()?.token));
    let new = span
        .picks
        .clone()
        .zip(tokens)
        .find(|(position, token)| span.tokens.get(position + 1) != Some(token));
    new.filter(|_| span.draws_next).map(|(_, token)| token)
}

/// Every token in a plan must be in the model's vocabulary.
impl<B: Backend> Executor for Model<B> {
    fn capacity(&self) -> Capacity {
        self.pools.capacity
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        self.step(plan)
            .map_err(|error| StepError(error.to_string()))
    }
}
