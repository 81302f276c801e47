//! Lets the fake model run ahead. A step is computed only when it is waited for, which is the worst
//! case for whatever touches its pages too early.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use reflexd_step::{
    AllowedTokens, Executor, PageCopy, PageId, Pipeline, SamplingParams, Span, StateMove,
    StepError, StepOutput, StepPlan, Token,
};

use super::FakeModel;

#[derive(Default)]
pub(crate) struct FakePipeline {
    unfinished: VecDeque<OwnedPlan>,
    last_picks: Vec<Token>,
    /// How many steps were started while another was unfinished.
    pub(crate) overlapped_steps: usize,
    /// Starting a step takes this long if the device is idle, and is hidden if it is not.
    pub(crate) start_time: Duration,
}

impl FakePipeline {
    pub(super) fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }
}

struct OwnedPlan {
    copies: Vec<PageCopy>,
    window_copies: Vec<PageCopy>,
    spans: Vec<OwnedSpan>,
}

struct OwnedSpan {
    tokens: Vec<Token>,
    known_len: usize,
    positions: Range<usize>,
    picks: Vec<usize>,
    proposal_len: usize,
    unread_pick: Option<usize>,
    pages: Vec<PageId>,
    window_pages: Vec<PageId>,
    state: Option<StateMove>,
    sampling: SamplingParams,
    allowed: Vec<AllowedTokens>,
}

impl OwnedSpan {
    fn new(span: &Span<'_>) -> Self {
        Self {
            tokens: span.tokens.to_vec(),
            known_len: span.known_len,
            positions: span.positions.clone(),
            picks: span.picks.clone(),
            proposal_len: span.proposal_len(),
            unread_pick: span.unread_pick,
            pages: span.pages.to_vec(),
            window_pages: span.window_pages.to_vec(),
            state: span.state,
            sampling: span.sampling.clone(),
            allowed: span.allowed.to_vec(),
        }
    }

    fn as_span(&self) -> Span<'_> {
        Span {
            tokens: &self.tokens,
            known_len: self.known_len,
            prompt_len: 0,
            distinct_tokens: &[],
            positions: self.positions.clone(),
            picks: self.picks.clone(),
            // Nothing is announced here, so a drawn token counts only before a proposal.
            next_tokens: self.proposal_len + self.proposal_len.min(1),
            unread_pick: None,
            pages: &self.pages,
            window_pages: &self.window_pages,
            state: self.state,
            adapter: None,
            sampling: &self.sampling,
            allowed: &self.allowed,
        }
    }
}

impl Pipeline for FakeModel {
    fn start(&mut self, plan: &StepPlan<'_>) -> Result<(), StepError> {
        // This step's evictions would hide that a slot of the running one has been offloaded.
        for running in &self.pipeline.as_ref().unwrap().unfinished {
            for span in &running.spans {
                self.check_not_offloaded(&span.as_span());
            }
        }
        // The tiers save what this step will overwrite at once, whatever an earlier one has done.
        if let Some(store) = &self.store {
            store.contents().catch_up(&mut self.memory);
        }

        let pipeline = self.pipeline.as_mut().unwrap();
        match pipeline.unfinished.len() {
            0 => *self.clock.lock().unwrap() += pipeline.start_time,
            1 => pipeline.overlapped_steps += 1,
            _ => panic!("a third step was started"),
        }
        pipeline.unfinished.push_back(OwnedPlan {
            copies: plan.copies.to_vec(),
            window_copies: plan.window_copies.to_vec(),
            spans: plan.spans.iter().map(OwnedSpan::new).collect(),
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<StepOutput, StepError> {
        let pipeline = self.pipeline.as_mut().unwrap();
        let mut plan = pipeline.unfinished.pop_front().unwrap();
        for span in &mut plan.spans {
            if let Some(pick) = span.unread_pick {
                assert_eq!(span.positions, span.tokens.len()..span.tokens.len() + 1);
                span.tokens.push(pipeline.last_picks[pick]);
            }
        }

        let outcome = self.run(&StepPlan {
            copies: &plan.copies,
            window_copies: &plan.window_copies,
            spans: plan.spans.iter().map(OwnedSpan::as_span).collect(),
            upcoming: Vec::new(),
        });

        let pipeline = self.pipeline.as_mut().unwrap();
        match &outcome {
            Ok(output) => {
                let picks = output.picks.iter();
                let tokens = picks.map(|pick| pick.as_ref().map_or(Token(0), |pick| pick.token));
                pipeline.last_picks = tokens.collect();
            }
            Err(_) => pipeline.unfinished.clear(),
        }
        outcome
    }
}
