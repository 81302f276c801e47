//! A loaded model, which turns a step's plan into a batch and its logits into picks.

mod keys;
mod output;
mod pipeline;
mod rehearsal;
mod short_step;
mod stages;

use std::collections::VecDeque;
use std::sync::Arc;

use reflexd_compute::{Backend, Batch, ComputeError, Draw, Precision, StateSlots, UNREAD};
use reflexd_step::{Capacity, Executor, Pipeline, Span, StepError, StepOutput, StepPlan};

use self::output::OutputLayout;
use self::short_step::{Draws, is_short};
pub use self::stages::Stages;
use crate::adapters::LoadedAdapters;
use crate::checkpoint::Checkpoint;
use crate::decoder::Decoder;
use crate::dry_run::DryRun;
use crate::error::LoadError;
use crate::kv_cache::{CacheSize, KvCache, SideLayers, short_step_tokens};
use crate::quantization::Quantization;
use crate::sampler::{PickRows, Sampler};
use crate::spec::Spec;
use crate::stage::Stage;
use crate::step::{self, Hidden, KeptInputs, Rows, Step, Workspace};
use crate::tables::{TableMetrics, TableOptions, Tables};

/// Rows of logits are large, so they are computed for only this fraction of a step at a time.
const LOGIT_SHARE: usize = 8;
const MAX_LOGIT_ROWS: usize = 128;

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
    decoder: Box<dyn Decoder<B>>,
    stage: Stage,
    spec: Spec,
    side_layers: SideLayers,
    vocabulary: usize,
    tables: Tables<B>,
    adapters: LoadedAdapters<B::Adapter>,
    cache: KvCache<B>,
    workspace: Workspace<B>,
    /// A model with an MTP head has these buffers for its short steps.
    short_workspace: Option<Workspace<B>>,
    /// A later stage receives the residual here.
    inbox: Option<Rows<B>>,
    /// An earlier stage keeps its pass until the last has drawn.
    passed_on: Option<ForwardPass<B>>,
    /// The hidden states that the next logits are computed from.
    picked_hidden: B::Buffer,
    logits: B::Buffer,
    sampler: Sampler,
    batch: Batch,
    tokens: Vec<u32>,
    /// The steps that have been started and not finished, oldest first.
    unfinished: VecDeque<(OutputLayout, SpanErrors)>,
}

/// For each span of a step, why it has failed.
type SpanErrors = Vec<Option<StepError>>;

/// What a step's forward pass leaves behind.
struct ForwardPass<B: Backend> {
    hidden: Hidden<B>,
    /// These are present if the step is a short one.
    kept: Option<KeptInputs<B>>,
    adapter_errors: SpanErrors,
}

impl<B: Backend> Model<B> {
    pub fn load(
        backend: B,
        checkpoint: &Checkpoint,
        options: ModelOptions,
    ) -> Result<Self, LoadError> {
        Self::load_stage(
            backend,
            checkpoint,
            checkpoint.whole(),
            options,
            Arc::default(),
        )
    }

    /// Loads some layers, for [`Stages`] to run with the others. All must have one size of cache.
    pub fn load_stage(
        mut backend: B,
        checkpoint: &Checkpoint,
        stage: Stage,
        options: ModelOptions,
        table_metrics: Arc<TableMetrics>,
    ) -> Result<Self, LoadError> {
        let step_tokens = options.step_tokens;
        let config = checkpoint.config;
        let side_layers = SideLayers::of(&checkpoint.spec);
        let own_spec;
        let spec = if stage == checkpoint.whole() {
            &checkpoint.spec
        } else {
            (_, own_spec) = checkpoint.load_decoder(&mut DryRun, options.quantization, stage)?;
            &own_spec
        };
        // These come first, so that a shape which the back end refuses does not wait for the
        // weights.
        let mut cache = KvCache::new(&mut backend, spec, side_layers, options.cache, step_tokens)?;
        let workspace = Workspace::new(&mut backend, &checkpoint.workspace, step_tokens)?;
        let short_tokens = cache.capacity.short_step_tokens;
        let mut short_workspace = match &checkpoint.short_workspace {
            Some(shapes) => Some(Workspace::new(&mut backend, shapes, short_tokens)?),
            None => None,
        };

        let (decoder, spec) = checkpoint.load_decoder(&mut backend, options.quantization, stage)?;
        if spec.mtp_failure.is_some() {
            // The tiers tell entries that have the head's keys from the others by their size.
            cache = KvCache::new(&mut backend, &spec, side_layers, options.cache, step_tokens)?;
            short_workspace = None;
        }
        let tables = Tables::load(
            &mut backend,
            &spec.tables,
            options.tables,
            step_tokens,
            table_metrics,
        )?;
        let rows = if stage.is_last() {
            logit_rows(step_tokens)
        } else {
            1
        };
        let residual_width = checkpoint.workspace.residual_width;
        let inbox =
            (!stage.is_first()).then(|| step::inbox(&mut backend, residual_width, step_tokens));
        Ok(Self {
            stage,
            side_layers,
            inbox: inbox.transpose()?,
            passed_on: None,
            picked_hidden: backend.buffer(rows, config.hidden_size, Precision::Half)?,
            logits: backend.buffer(rows, config.vocab_size, Precision::Full)?,
            backend,
            decoder,
            spec,
            vocabulary: config.vocab_size,
            tables,
            adapters: LoadedAdapters::new(),
            cache,
            workspace,
            short_workspace,
            sampler: Sampler::default(),
            batch: Batch::default(),
            tokens: Vec::new(),
            unfinished: VecDeque::new(),
        })
    }

    /// About what `load` takes on a GPU besides the weights and the KV cache.
    pub fn activation_bytes(checkpoint: &Checkpoint, step_tokens: usize) -> usize {
        let logit_bytes = logit_rows(step_tokens) * checkpoint.config.vocab_size * size_of::<f32>();
        let short_bytes = checkpoint.short_workspace.as_ref().map_or(0, |shapes| {
            short_step_tokens(&checkpoint.spec, step_tokens) * shapes.bytes_per_token()
        });
        step_tokens * checkpoint.workspace.bytes_per_token() + short_bytes + logit_bytes
    }

    /// What `load_stage` adds to that for a later stage.
    pub fn inbox_bytes(checkpoint: &Checkpoint, step_tokens: usize) -> usize {
        step_tokens * checkpoint.workspace.residual_width * size_of::<f32>()
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    pub fn backend_mut(&mut self) -> &mut B {
        &mut self.backend
    }

    pub fn into_backend(self) -> B {
        self.backend
    }

    pub fn table_metrics(&self) -> Arc<TableMetrics> {
        Arc::clone(&self.tables.metrics)
    }

    /// Why the checkpoint's MTP head could not be loaded. The model then runs without it.
    pub fn mtp_failure(&self) -> Option<&LoadError> {
        self.spec.mtp_failure.as_ref()
    }

    /// Whether the host has a part in each step's lookups in the tables.
    pub fn tables_need_the_host(&self) -> bool {
        self.tables.need_the_host()
    }

    /// Replaces the cache, for a device whose free memory is known only once the model is on it.
    pub fn with_cache(mut self, size: CacheSize) -> Result<Self, ComputeError> {
        let step_tokens = self.cache.capacity.step_tokens;
        self.cache = KvCache::new(
            &mut self.backend,
            &self.spec,
            self.side_layers,
            size,
            step_tokens,
        )?;
        Ok(self)
    }

    fn step(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, ComputeError> {
        let pass = self.forward_and_sample(plan);
        self.upload_known_rows(plan)?;
        let mut drawn = self.backend.finish()?;
        let errors = self.span_errors(&pass);

        let layout = OutputLayout::new(plan, pass.kept.is_some());
        self.end_short_step(plan, pass, Draws::Read(&mut drawn))?;
        let mut output = layout.read(drawn);
        self.prefetch_after(plan, &output)?;
        fail_spans(&mut output, errors);
        Ok(output)
    }

    /// Lets the next step's rows of the tables follow this step's operations to the device. A drawn
    /// token would change which rows those are, so then their upload waits.
    fn upload_known_rows(&mut self, plan: &StepPlan<'_>) -> Result<(), ComputeError> {
        if plan.spans.iter().any(Span::draws_next) {
            return Ok(());
        }
        self.tables.upload_prefetched(&mut self.backend)
    }

    /// Starts to fetch the next step's rows, now that its tokens are known.
    fn prefetch_after(
        &mut self,
        plan: &StepPlan<'_>,
        output: &StepOutput,
    ) -> Result<(), ComputeError> {
        self.tables
            .prefetch(&keys::after(self.spec.ngrams, plan, output));
        self.tables.upload_prefetched(&mut self.backend)
    }

    /// A span fails if it went without its adapter, or one of its tokens got zeros for a row of a
    /// table.
    fn span_errors(&self, pass: &ForwardPass<B>) -> SpanErrors {
        let mut errors = pass.adapter_errors.clone();
        for (error, sequence) in errors.iter_mut().zip(self.batch.sequences()) {
            if let Some(cause) = self.tables.failure(sequence.rows.clone()) {
                *error = Some(StepError(cause.into()));
            }
        }
        errors
    }

    /// Gives the back end the operations of the stage's layers. Also returns the rows that yield a
    /// pick.
    fn forward(&mut self, plan: &StepPlan<'_>, is_short: bool) -> (ForwardPass<B>, Vec<u32>) {
        let picked_rows = self.lay_out(plan);
        let adapter_errors = self.load_adapters(plan);
        let ngrams = self.spec.ngrams;
        self.tables
            .begin_step(&keys::of_step(ngrams, plan), &keys::upcoming(ngrams, plan));
        self.cache.copy_pages(&mut self.backend, plan);

        let (decoder, mut step) = self.decoder_and_step(is_short);
        step.needs_logits = !picked_rows.is_empty();
        step.kept = is_short.then(KeptInputs::default);
        let pass = ForwardPass {
            hidden: decoder.forward(&mut step),
            kept: step.kept,
            adapter_errors,
        };
        self.adapters.end_batch();
        (pass, picked_rows)
    }

    fn load_adapters(&mut self, plan: &StepPlan<'_>) -> SpanErrors {
        let spans = plan.spans.iter();
        let spans: Vec<_> = spans.map(|it| (it.positions.len(), it.adapter)).collect();
        let upload = |changes| self.backend.load_adapter(changes);
        self.adapters.begin_step(&spans, &self.spec.linears, upload)
    }

    /// Gives the back end the operations that lead to the step's picks, and leaves it to the caller
    /// to end the step.
    fn forward_and_sample(&mut self, plan: &StepPlan<'_>) -> ForwardPass<B> {
        let (pass, picked_rows) = self.forward(plan, is_short(self.cache.capacity, plan));
        let positions: Vec<_> = picked_positions(plan).collect();
        self.sample(&pass.hidden.rows, &picked_rows, |sampler, index, rows| {
            let (span, position) = positions[index];
            sampler.draw_after(span, position, rows)
        });
        pass
    }

    /// The step of the batch that has been laid out.
    fn decoder_and_step(&mut self, is_short: bool) -> (&dyn Decoder<B>, Step<'_, B>) {
        let short_workspace = self.short_workspace.as_ref().filter(|_| is_short);
        let step = Step {
            backend: &mut self.backend,
            batch: &self.batch,
            tokens: &self.tokens,
            adapters: self.adapters.for_step(),
            needs_logits: true,
            inbox: self.inbox.as_ref(),
            tables: &self.tables,
            cache: &mut self.cache,
            workspace: short_workspace.unwrap_or(&self.workspace),
            kept: None,
        };
        (&*self.decoder, step)
    }

    /// Lays the plan's spans end to end, as the rows of a batch. Returns the rows that yield a
    /// pick.
    fn lay_out(&mut self, plan: &StepPlan<'_>) -> Vec<u32> {
        self.batch.clear();
        self.tokens.clear();
        let mut picked_rows = Vec::new();
        for span in &plan.spans {
            for &position in &span.picks {
                let row = self.batch.rows() + position - span.positions.start;
                picked_rows.push(row as u32);
            }
            if let Some(pick) = span.unread_pick {
                self.tokens.push(UNREAD + pick as u32);
            } else {
                let tokens = &span.tokens[span.positions.clone()];
                self.tokens.extend(tokens.iter().map(|token| token.0));
            }
            self.batch
                .push(span.positions.clone(), span.pages.iter().map(|page| page.0));
            if !span.window_pages.is_empty() {
                self.batch
                    .set_window_pages(span.window_pages.iter().map(|page| page.0));
            }
            if let Some(state) = span.state {
                self.batch.set_state(StateSlots {
                    from: state.from,
                    to: state.to,
                });
            }
        }
        picked_rows
    }

    /// Makes one draw from each of these rows of `hidden`, in order. `describe` is given its index.
    fn sample(
        &mut self,
        hidden: &Rows<B>,
        rows: &[u32],
        describe: impl Fn(&mut Sampler, usize, PickRows) -> Draw,
    ) {
        let backend = &mut self.backend;
        let at_once = logit_rows(self.cache.capacity.step_tokens);
        for (chunk, step_rows) in rows.chunks(at_once).enumerate() {
            backend.gather(hidden, step_rows, &mut self.picked_hidden);
            self.decoder
                .logits(backend, &self.picked_hidden, &mut self.logits);

            let mut draws = Vec::with_capacity(step_rows.len());
            for (row, &step_row) in step_rows.iter().enumerate() {
                let rows = PickRows {
                    step: step_row as usize,
                    logits: row,
                };
                draws.push(describe(&mut self.sampler, chunk * at_once + row, rows));
            }
            backend.sample(&self.logits, &self.picked_hidden, &draws);
        }
    }
}

fn picked_positions<'a>(plan: &'a StepPlan<'_>) -> impl Iterator<Item = (&'a Span<'a>, usize)> {
    plan.spans
        .iter()
        .flat_map(|span| span.picks.iter().map(move |&position| (span, position)))
}

fn fail_spans(output: &mut StepOutput, errors: SpanErrors) {
    for (result, error) in output.spans.iter_mut().zip(errors) {
        if let Some(error) = error {
            *result = Err(error);
        }
    }
}

/// Every token in a plan must be in the model's vocabulary.
impl<B: Backend> Executor for Model<B> {
    fn capacity(&self) -> Capacity {
        self.cache.capacity
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        self.step(plan)
            .map_err(|error| StepError(error.to_string()))
    }

    /// The host cannot supply a table's rows for a token that it has not read.
    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        if self.backend.runs_ahead() && !self.tables.need_the_host() {
            Some(self)
        } else {
            None
        }
    }
}
