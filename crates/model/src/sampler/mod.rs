//! Turns a request's sampling settings into draws, and makes the picks that need the logits on the
//! host.
//!
//! A draw depends on the logits, the tokens so far and the seed, and on no state of the sampler.

mod penalties;
#[cfg(test)]
mod tests;

use reflexd_compute::{Draw, all_finite};
use reflexd_step::{AllowedTokens, Logprobs, Pick, Span, StepError, Token};

use self::penalties::Penalties;

/// It holds only scratch memory.
#[derive(Default)]
pub(crate) struct Sampler {
    host: reflexd_compute::Sampler,
    penalties: Penalties,
}

/// Whether the pick after `position` is a drawn token without log-probabilities. The back end can
/// make such a pick by itself, and need not copy the logits to the host.
pub(crate) fn can_sample_on_device(span: &Span<'_>, position: usize) -> bool {
    span.sampling.logprobs.is_none() && position + 1 >= span.known_len
}

/// Makes a pick without log-probabilities. A draw has no token if the logits were not finite.
pub(crate) fn pick_without_logprobs(token: Option<u32>) -> Result<Pick, StepError> {
    let Some(token) = token else {
        let message = "the model's logits are not finite, so its weights may be damaged";
        return Err(StepError(message.into()));
    };
    Ok(Pick {
        token: Token(token),
        logprobs: None,
    })
}

impl Sampler {
    /// Scores the token after `position` if it is known, and draws it if not.
    pub(crate) fn pick(
        &mut self,
        logits: &[f32],
        span: &Span<'_>,
        position: usize,
    ) -> Result<Pick, StepError> {
        let token = match span.tokens[..span.known_len].get(position + 1) {
            Some(known) if all_finite(logits) => Some(known.0),
            Some(_) => None,
            None => {
                let draw = self.draw_after(span, position, 0);
                self.host.draw(logits, &draw)
            }
        };

        let mut pick = pick_without_logprobs(token)?;
        if let Some(top_count) = span.sampling.logprobs {
            let labels = &span.sampling.labels;
            pick.logprobs = Some(self.logprobs(logits, pick.token, top_count, labels));
        }
        Ok(pick)
    }

    /// Describes the draw of the token after `position`, whose logits are in this row of the batch.
    pub(crate) fn draw_after(&mut self, span: &Span<'_>, position: usize, row: usize) -> Draw {
        let draw_index = position + 1 - span.known_len;
        let allowed = match span.allowed.get(draw_index) {
            Some(AllowedTokens::Mask(tokens)) => Some(tokens.clone()),
            _ => None,
        };

        let sampling = span.sampling;
        Draw {
            row,
            adjustments: self.penalties.adjustments(span, position),
            allowed,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            uniform: uniform(sampling.seed, position),
        }
    }

    fn logprobs(
        &mut self,
        logits: &[f32],
        token: Token,
        top_count: usize,
        labels: &[Token],
    ) -> Logprobs {
        let (picked, top) = self.host.logprobs(logits, token.0, top_count);
        // Log-probabilities differ from each other just as their logits do.
        let logprob_of = |label: &Token| logits[label.index()] - logits[token.index()] + picked;
        Logprobs {
            picked,
            top: top.map(|(id, logprob)| (Token(id), logprob)).collect(),
            labels: labels.iter().map(logprob_of).collect(),
            hidden: Vec::new(),
        }
    }
}

/// A number in `[0, 1)` that depends only on the seed and the position.
fn uniform(seed: u64, position: usize) -> f64 {
    let stream = split_mix_64(seed);
    let bits = split_mix_64(stream.wrapping_add(position as u64));
    // An `f64` holds the top 53 bits exactly.
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

/// The generator is spelled out here so that no upgrade of a crate changes what a seed gives.
fn split_mix_64(state: u64) -> u64 {
    let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}
