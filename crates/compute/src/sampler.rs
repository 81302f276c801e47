//! Draws a token from a row of logits on the host. It defines what a device's sampler must do.
//!
//! The order is adjustments, the mask, temperature, top-k, top-p, min-p.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

/// A token this many nats below the best one is never drawn. Even a huge vocabulary of them weighs under 1e-5.
const NEGLIGIBLE: f32 = 25.0;

/// A token with a logit or a weight.
type Candidate = (u32, f32);

/// Everything but the logits that decides one token.
#[derive(Clone, Debug)]
pub struct Draw {
    /// The row of logits.
    pub row: usize,
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// If not all tokens may be drawn, token `t` may if bit `t % 32` of word `t / 32` is set.
    pub allowed: Option<Vec<u32>>,
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// In `[0, 1)`: how far through the remaining weight, in order of token, the drawn one lies.
    pub chance: f64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    /// Scales the logit towards unlikely. One does nothing.
    pub penalty: f32,
    /// Added after that. Negative infinity bans the token.
    pub bias: f32,
}

/// Holds only scratch memory.
#[derive(Default)]
pub struct Sampler {
    adjusted: Vec<f32>,
    candidates: Vec<Candidate>,
}

pub fn all_finite(logits: &[f32]) -> bool {
    // Not `all`, whose early exit would keep this from being vectorized.
    logits
        .iter()
        .fold(true, |finite, logit| finite & logit.is_finite())
}

impl Sampler {
    /// Returns `None` if a logit is not finite.
    pub fn draw(&mut self, logits: &[f32], draw: &Draw) -> Option<u32> {
        if !all_finite(logits) {
            return None;
        }
        logits.clone_into(&mut self.adjusted);
        for &Adjustment {
            token,
            penalty,
            bias,
        } in &draw.adjustments
        {
            let logit = &mut self.adjusted[token as usize];
            let penalized = if *logit > 0.0 {
                *logit / penalty
            } else {
                *logit * penalty
            };
            *logit = penalized.clamp(f32::MIN, f32::MAX) + bias;
        }
        for (logits, word) in self
            .adjusted
            .chunks_mut(32)
            .zip(draw.allowed.iter().flatten())
        {
            for (bit, logit) in logits.iter_mut().enumerate() {
                // An allowed token that is banned still beats one that is not allowed.
                *logit = if word >> bit & 1 == 1 {
                    logit.max(f32::MIN)
                } else {
                    f32::NEG_INFINITY
                };
            }
        }
        let highest = highest(&self.adjusted);
        let best = || {
            self.adjusted
                .iter()
                .position(|&logit| logit == highest)
                .unwrap_or(0) as u32
        };
        if draw.temperature == 0.0 {
            return Some(best());
        }
        let candidates = &mut self.candidates;
        collect(
            &self.adjusted,
            highest - NEGLIGIBLE * draw.temperature,
            candidates,
        );
        if draw.top_k > 0 {
            keep_best(candidates, draw.top_k);
        }
        for (_, value) in candidates.iter_mut() {
            *value = ((*value - highest) / draw.temperature).exp();
        }
        if draw.top_p < 1.0 {
            keep_nucleus(candidates, draw.top_p.into());
        }
        // The best token weighs exactly one.
        candidates.retain(|&(_, weight)| weight >= draw.min_p);
        candidates.sort_unstable_by_key(|&(token, _)| token);
        let drawn = first_beyond(candidates, draw.chance * total_weight(candidates));
        Some(drawn.map_or_else(best, |index| candidates[index].0))
    }

    /// The log-probability of `picked`, and the `count` likeliest tokens with theirs.
    pub fn logprobs(
        &mut self,
        logits: &[f32],
        picked: u32,
        count: usize,
    ) -> (f32, impl Iterator<Item = (u32, f32)>) {
        let highest = highest(logits);
        let log_total = logits
            .iter()
            .map(|logit| f64::from((logit - highest).exp()))
            .sum::<f64>()
            .ln() as f32;
        let logprob = move |logit: f32| logit - highest - log_total;
        collect(logits, f32::NEG_INFINITY, &mut self.candidates);
        keep_best(&mut self.candidates, count);
        (
            logprob(logits[picked as usize]),
            self.candidates
                .iter()
                .map(move |&(token, logit)| (token, logprob(logit))),
        )
    }
}

fn highest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn collect(logits: &[f32], floor: f32, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    candidates.extend(
        (0..)
            .zip(logits.iter().copied())
            .filter(|&(_, logit)| logit >= floor),
    );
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
    candidates
        .iter()
        .map(|&(_, weight)| f64::from(weight))
        .sum()
}

/// The index at which the running total of the weights passes `threshold`.
fn first_beyond(candidates: &[Candidate], threshold: f64) -> Option<usize> {
    let mut total = 0.0;
    candidates.iter().position(|&(_, weight)| {
        total += f64::from(weight);
        total > threshold
    })
}
