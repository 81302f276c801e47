//! Runs a model on one passage at a time, without a scheduler.

use reflexd_compute::{Cpu, PAGE_TOKENS};
use reflexd_model::{
    CacheSize, Checkpoint, LoadError, Model, ModelOptions, Placement, Quantization,
};
use reflexd_step::{
    Executor, PageId, SamplingParams, Span, StepError, StepOutput, StepPlan, Token,
};

use crate::observations::Observations;
use crate::observer::Observer;

/// The most tokens in a passage.
pub(crate) const PASSAGE_TOKENS: usize = 512;

const PAGES: usize = PASSAGE_TOKENS / PAGE_TOKENS;

/// Every token that it is given must be in the model's vocabulary.
pub struct Reader(Model<Observer>);

impl Reader {
    pub fn load(cpu: Cpu, checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let layers = checkpoint.kv_layers();
        let observer = Observer {
            cpu,
            observations: Observations::new(layers[0], layers.len()),
            places: None,
        };
        let options = ModelOptions {
            quantization: Quantization::None,
            tables: Placement::File.into(),
            cache: CacheSize {
                pages: PAGES,
                side: 0,
            },
            step_tokens: PASSAGE_TOKENS,
        };
        Ok(Self(Model::load(observer, checkpoint, options)?))
    }

    /// The log-probability of each token after the first.
    pub fn score(&mut self, passage: &[Token]) -> Result<Vec<f32>, StepError> {
        self.0.backend_mut().places = None;
        let mut scores = Vec::new();
        for pick in self.run(passage, passage.len() - 1)?.picks {
            scores.push(pick?.logprobs.map_or(f32::NAN, |logprobs| logprobs.picked));
        }
        Ok(scores)
    }

    /// Adds the passage's keys and values to the observations.
    pub fn observe(&mut self, passage: &[Token]) -> Result<(), StepError> {
        let observer = self.0.backend_mut();
        observer.places = Some(observer.observations.count(passage));
        self.run(passage, 0)?;
        Ok(())
    }

    /// Frees the weights.
    pub(crate) fn into_observations(self) -> Observations {
        self.0.into_backend().observations
    }

    /// Computes the whole passage in one step, and scores the tokens after its first `picks`.
    fn run(&mut self, tokens: &[Token], picks: usize) -> Result<StepOutput, StepError> {
        let pages: Vec<PageId> = (0..PAGES as u32).map(PageId).collect();
        let span = Span {
            tokens,
            known_len: tokens.len(),
            prompt_len: tokens.len(),
            distinct_tokens: &[],
            positions: 0..tokens.len(),
            picks: (0..picks).collect(),
            next_tokens: 0,
            unread_pick: None,
            pages: &pages,
            window_pages: &[],
            state: None,
            adapter: None,
            sampling: &SamplingParams {
                logprobs: Some(0),
                ..SamplingParams::default()
            },
            allowed: &[],
        };
        let output = self.0.run(&StepPlan {
            copies: &[],
            window_copies: &[],
            spans: vec![span],
            upcoming: Vec::new(),
        })?;
        output.spans[0].clone()?;
        Ok(output)
    }
}
