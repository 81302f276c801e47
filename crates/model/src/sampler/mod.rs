//! Draws a token from a row of logits.
//!
//! The order is penalties, bias, temperature, top-k, top-p, min-p. A draw depends on the logits, the tokens so far and
//! the seed, and on no state of the sampler.

#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use reflexd_step::{Logprobs, Pick, Sampling, Span, StepError, Token};

/// A token this many nats below the best one is never drawn. Even a huge vocabulary of them weighs under 1e-5.
const NEGLIGIBLE: f32 = 25.0;

/// A token with a logit or a weight.
type Candidate = (Token, f32);

/// Holds only scratch memory.
#[derive(Default)]
pub(crate) struct Sampler {
    adjusted: Vec<f32>,
    generated: Vec<Token>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Scores the token after `position` if it is known, and draws it if not.
    pub(crate) fn pick(&mut self, logits: &[f32], span: &Span<'_>, position: usize) -> Result<Pick, StepError> {
        // Not `all`, whose early exit would keep this from being vectorized.
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(StepError("the model's logits are not finite, so its weights may be damaged".into()));
        }
        let token = match span.tokens.get(position + 1) {
            Some(&known) => known,
            None => {
                self.adjust(logits, span);
                self.draw(span.sampling, uniform(span.sampling.seed, position))
            }
        };
        Ok(Pick { token, logprobs: span.sampling.logprobs.map(|top| self.logprobs(logits, token, top)) })
    }

    fn adjust(&mut self, logits: &[f32], span: &Span<'_>) {
        let sampling = span.sampling;
        logits.clone_into(&mut self.adjusted);
        if sampling.repetition_penalty != 1.0 {
            for token in span.tokens {
                let (logit, penalty) = (logits[token.index()], sampling.repetition_penalty);
                let penalized = if logit > 0.0 { logit / penalty } else { logit * penalty };
                self.adjusted[token.index()] = penalized.clamp(f32::MIN, f32::MAX);
            }
        }
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            span.tokens[span.prompt_len..].clone_into(&mut self.generated);
            self.generated.sort_unstable();
            for run in self.generated.chunk_by(Token::eq) {
                self.adjusted[run[0].index()] -=
                    sampling.presence_penalty + sampling.frequency_penalty * run.len() as f32;
            }
        }
        for (token, bias) in &sampling.logit_bias {
            self.adjusted[token.index()] += bias;
        }
    }

    /// `chance` is uniform in `[0, 1)`.
    fn draw(&mut self, sampling: &Sampling, chance: f64) -> Token {
        let highest = highest(&self.adjusted);
        let best = || Token(self.adjusted.iter().position(|&logit| logit == highest).unwrap_or(0) as u32);
        if sampling.temperature == 0.0 {
            return best();
        }
        let candidates = &mut self.candidates;
        collect(&self.adjusted, highest - NEGLIGIBLE * sampling.temperature, candidates);
        if sampling.top_k > 0 {
            keep_best(candidates, sampling.top_k);
        }
        for (_, value) in candidates.iter_mut() {
            *value = ((*value - highest) / sampling.temperature).exp();
        }
        if sampling.top_p < 1.0 {
            keep_nucleus(candidates, sampling.top_p.into());
        }
        // The best token weighs exactly one.
        candidates.retain(|&(_, weight)| weight >= sampling.min_p);
        first_beyond(candidates, chance * total_weight(candidates)).map_or_else(best, |index| candidates[index].0)
    }

    fn logprobs(&mut self, logits: &[f32], picked: Token, top: usize) -> Logprobs {
        let highest = highest(logits);
        let log_total = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
        let logprob = |logit: f32| logit - highest - log_total;
        collect(logits, f32::NEG_INFINITY, &mut self.candidates);
        keep_best(&mut self.candidates, top);
        let top = self.candidates.iter().map(|&(token, logit)| (token, logprob(logit))).collect();
        Logprobs { picked: logprob(logits[picked.index()]), top }
    }
}

fn highest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn collect(logits: &[f32], floor: f32, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    candidates.extend((0..).map(Token).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor));
}

/// Ties go to the lower token id, so that the order is the same every time.
fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(best_first);
}

/// Keeps the fewest candidates that have more than `share` of the weight.
fn keep_nucleus(candidates: &mut Vec<Candidate>, share: f64) {
    let total = total_weight(candidates);
    // Those under this floor together weigh less than what is cut, so they need no sorting.
    let floor = (1.0 - share) * total / candidates.len() as f64;
    candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
    candidates.sort_unstable_by(best_first);
    if let Some(last) = first_beyond(candidates, share * total) {
        candidates.truncate(last + 1);
    }
}

fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The index at which the running total of the weights passes `threshold`.
fn first_beyond(candidates: &[Candidate], threshold: f64) -> Option<usize> {
    let mut total = 0.0;
    candidates.iter().position(|&(_, weight)| {
        total += f64::from(weight);
        total > threshold
    })
}

/// A number in `[0, 1)` made by SplitMix64's mixer. It is spelled out so that no upgrade changes what a seed gives.
fn uniform(seed: u64, position: usize) -> f64 {
    let mix = |state: u64| {
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    (mix(mix(seed).wrapping_add(position as u64)) >> 11) as f64 / (1_u64 << 53) as f64
}
