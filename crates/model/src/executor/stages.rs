//! A model whose layers are on several devices, which run one after another.
//!
//! The residual goes from one to the next through the host, so they need no link of their own. Each
//! has the keys, values and states of its own layers, in pages and slots of the same numbers.

use reflexd_compute::{Backend, ComputeError, SlotCopier};
use reflexd_step::{Capacity, Executor, Pipeline, StepError, StepOutput, StepPlan};

use super::short_step::is_short;
use super::{Model, SpanErrors, fail_spans};

const PASSED_ON: &str = "the stage has passed the step on";

/// What an earlier stage leaves of a step.
struct Handover {
    residual: Vec<f32>,
    errors: SpanErrors,
}

/// A [`Model`] on any back end.
trait AnyStage: Executor + Send {
    /// Takes the residual that the step's layers start from.
    fn receive(&mut self, residual: &[f32]) -> Result<(), ComputeError>;

    fn pass_on(&mut self, plan: &StepPlan<'_>, is_short: bool) -> Result<Handover, ComputeError>;

    /// Follows `pass_on`, once the last stage has drawn.
    fn end_step(&mut self, plan: &StepPlan<'_>, output: &StepOutput) -> Result<(), ComputeError>;

    fn copiers(&self) -> Result<[Box<dyn SlotCopier>; 2], ComputeError>;

    fn numerics(&self) -> String;
}

impl<B: Backend> AnyStage for Model<B> {
    fn receive(&mut self, residual: &[f32]) -> Result<(), ComputeError> {
        let inbox = self.inbox.as_mut().expect("it is not the first stage");
        self.backend.upload(residual, inbox)
    }

    fn pass_on(&mut self, plan: &StepPlan<'_>, is_short: bool) -> Result<Handover, ComputeError> {
        // A step that failed in a later stage may have left its buffers here.
        self.passed_on = None;
        let (pass, _) = self.forward(plan, is_short);
        self.upload_known_rows(plan)?;
        let residual = self
            .backend
            .download(&pass.hidden.residual, self.batch.rows())?;
        let errors = self.span_errors(&pass);
        self.passed_on = Some(pass);
        Ok(Handover { residual, errors })
    }

    fn end_step(&mut self, plan: &StepPlan<'_>, output: &StepOutput) -> Result<(), ComputeError> {
        let pass = self.passed_on.take().expect(PASSED_ON);
        if let Some(inputs) = &pass.kept {
            for (sequence, result) in output.spans.iter().enumerate() {
                self.reject(sequence, result.as_ref().map_or(0, |span| span.rewound));
            }
            if self.rewind(inputs, &pass.hidden) {
                self.backend.finish()?;
            }
        }
        self.prefetch_after(plan, output)
    }

    fn copiers(&self) -> Result<[Box<dyn SlotCopier>; 2], ComputeError> {
        self.cache.copiers(&self.backend)
    }

    fn numerics(&self) -> String {
        let numerics = self.backend.numerics();
        if self.stage.is_last() {
            return numerics;
        }
        format!("{numerics} up to layer {}", self.stage.layers().end)
    }
}

/// The stages of one model, in order. There may be just one.
#[derive(Default)]
pub struct Stages(Vec<Box<dyn AnyStage>>);

impl Stages {
    pub fn push<B: Backend>(&mut self, stage: Model<B>) {
        self.0.push(Box::new(stage));
    }

    /// One for the main pool of the cache, and one for its side pool. A slot has the bytes of one
    /// stage after another.
    pub fn copiers(&self) -> Result<[Box<dyn SlotCopier>; 2], ComputeError> {
        let mut pools = [Vec::new(), Vec::new()];
        for stage in &self.0 {
            for (pool, own) in pools.iter_mut().zip(stage.copiers()?) {
                if own.slot_bytes() > 0 {
                    pool.push(own);
                }
            }
        }
        Ok(pools.map(|pool| Box::new(pool) as Box<dyn SlotCopier>))
    }

    /// Names all that decides the bytes of a page or a state, the layers of each stage included.
    pub fn numerics(&self) -> String {
        let all: Vec<String> = self.0.iter().map(|stage| stage.numerics()).collect();
        all.join(", ")
    }
}

fn failed(error: ComputeError) -> StepError {
    StepError(error.to_string())
}

impl Executor for Stages {
    fn capacity(&self) -> Capacity {
        self.0[self.0.len() - 1].capacity()
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        let is_short = is_short(self.capacity(), plan);
        let last = self.0.len() - 1;
        let mut errors = Vec::new();
        for index in 0..last {
            let handover = self.0[index].pass_on(plan, is_short).map_err(failed)?;
            self.0[index + 1]
                .receive(&handover.residual)
                .map_err(failed)?;
            errors.push(handover.errors);
        }

        let mut output = self.0[last].run(plan)?;
        for stage in &mut self.0[..last] {
            stage.end_step(plan, &output).map_err(failed)?;
        }
        for errors in errors {
            fail_spans(&mut output, errors);
        }
        Ok(output)
    }

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        match &mut self.0[..] {
            [only] => only.pipeline(),
            _ => None,
        }
    }
}
