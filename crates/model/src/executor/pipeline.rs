//! Steps that are started before the one ahead of them has ended.

use reflexd_compute::{Backend, ComputeError};
use reflexd_step::{Pipeline, StepError, StepOutput, StepPlan};

use super::output::OutputLayout;
use super::short_step::Draws;
use super::{Model, fail_spans};

impl<B: Backend> Model<B> {
    fn abandon_steps(&mut self, error: &ComputeError) -> StepError {
        self.unfinished.clear();
        StepError(error.to_string())
    }
}

/// The device reads all tables by itself here, so no rows are prefetched.
impl<B: Backend> Pipeline for Model<B> {
    fn start(&mut self, plan: &StepPlan<'_>) -> Result<(), StepError> {
        let pass = self.forward_and_sample(plan);
        let layout = OutputLayout::new(plan, pass.kept.is_some());
        self.unfinished
            .push_back((layout, pass.adapter_errors.clone()));
        let ended = self.end_short_step(plan, pass, Draws::Unread);
        let submitted = ended.and_then(|()| self.backend.submit());
        submitted.map_err(|error| self.abandon_steps(&error))
    }

    fn finish(&mut self) -> Result<StepOutput, StepError> {
        let (layout, errors) = self.unfinished.pop_front().unwrap_or_default();
        let collected = self.backend.collect();
        let drawn = collected.map_err(|error| self.abandon_steps(&error))?;
        let mut output = layout.read(drawn);
        fail_spans(&mut output, errors);
        Ok(output)
    }
}
