//! A run as the exact tokens that the local model read and wrote, for reinforcement learning.

use reflexd_chat::Weights;
use serde::Serialize;

use crate::format::damaged;
use crate::reader::RunSummary;
use crate::record::{Ending, Output, Record};

/// This goes up when a member changes its meaning or is removed.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub(super) struct Rollout<'a> {
    version: u32,
    run: &'a str,
    key: &'a str,
    task: Option<&'a str>,
    reward: Option<f64>,
    segments: Vec<Segment>,
}

/// Steps whose prompts each begin with all the tokens before, so that one forward pass serves them.
#[derive(Serialize)]
struct Segment {
    weights: Weights,
    token_ids: Vec<u32>,
    /// It is one for a token that the model drew.
    loss_mask: Vec<u8>,
    /// That of each drawn token, and zero for the others.
    logprobs: Vec<f32>,
    /// Whether a length limit has cut off any of its replies.
    truncated: bool,
}

impl<'a> Rollout<'a> {
    pub(super) fn new(run: &'a RunSummary) -> Self {
        Self {
            version: VERSION,
            run: &run.run,
            key: &run.key,
            task: run.task.as_deref(),
            reward: run.reward,
            segments: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Does nothing for a reply that has no tokens.
    pub(super) fn add(&mut self, record: &Record, reply: &Output) -> rusqlite::Result<()> {
        let sample = reply.sample.as_ref();
        let Some(sample) = sample.filter(|sample| !sample.token_ids.is_empty()) else {
            return Ok(());
        };
        let prompt = record.outputs.prompts.get(sample.prompt);
        let prompt = prompt.ok_or_else(|| damaged("a reply has lost its prompt"))?;

        let segment = self.segment_for(prompt, &sample.weights);
        let new_input = &prompt[segment.token_ids.len()..];
        segment.token_ids.extend(new_input);
        segment.loss_mask.resize(prompt.len(), 0);
        segment.logprobs.resize(prompt.len(), 0.0);

        segment.token_ids.extend(&sample.token_ids);
        segment.loss_mask.resize(segment.token_ids.len(), 1);
        segment.logprobs.extend(&sample.logprobs);
        segment.truncated |= reply.ending == Ending::Cut;
        Ok(())
    }

    /// Agents may take turns within a run, so any segment can be the one that goes on.
    fn segment_for(&mut self, prompt: &[u32], weights: &Weights) -> &mut Segment {
        let goes_on =
            |each: &Segment| each.weights == *weights && prompt.starts_with(&each.token_ids);
        let found = self.segments.iter().rposition(goes_on);
        let position = found.unwrap_or(self.segments.len());
        if found.is_none() {
            self.segments.push(Segment {
                weights: weights.clone(),
                token_ids: Vec::new(),
                loss_mask: Vec::new(),
                logprobs: Vec::new(),
                truncated: false,
            });
        }
        &mut self.segments[position]
    }
}
