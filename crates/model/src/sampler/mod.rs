//! Turns a request's sampling settings into draws, and makes the picks that need the logits on the host.
//!
//! A draw depends on the logits, the tokens so far and the seed, and on no state of the sampler.

#[cfg(test)]
mod tests;

use reflexd_compute::{Adjustment, Draw, all_finite};
use reflexd_step::{Logprobs, Next, Pick, Span, StepError, Token};

/// Holds only scratch memory.
#[derive(Default)]
pub(crate) struct Sampler {
    host: reflexd_compute::Sampler,
    /// For each token, where its adjustment was last put. Stale entries are told by the token that they point at.
    places: Vec<usize>,
    generated: Vec<Token>,
}

/// Whether the pick after `position` is a bare token, which the back end can draw by itself.
pub(crate) fn is_bare_draw(span: &Span<'_>, position: usize) -> bool {
    span.sampling.logprobs.is_none() && position + 1 >= span.known
}

pub(crate) fn bare_pick(token: Option<u32>) -> Result<Pick, StepError> {
    let damaged =
        || StepError("the model's logits are not finite, so its weights may be damaged".into());
    Ok(Pick {
        token: Token(token.ok_or_else(damaged)?),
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
        let mut pick = bare_pick(match span.tokens[..span.known].get(position + 1) {
            Some(known) => all_finite(logits).then_some(known.0),
            None => {
                let draw = self.draw_after(span, position, 0);
                self.host.draw(logits, &draw)
            }
        })?;
        pick.logprobs = span.sampling.logprobs.map(|count| {
            let (picked, top) = self.host.logprobs(logits, pick.token.0, count);
            let label = |label: &Token| logits[label.index()] - logits[pick.token.index()] + picked;
            let labels = span.sampling.labels.iter().map(label).collect();
            let top = top
                .map(|(token, logprob)| (Token(token), logprob))
                .collect();
            Logprobs {
                picked,
                top,
                labels,
                hidden: Vec::new(),
            }
        });
        Ok(pick)
    }

    /// The draw of the token after `position`, from this row of logits.
    pub(crate) fn draw_after(&mut self, span: &Span<'_>, position: usize, row: usize) -> Draw {
        let sampling = span.sampling;
        Draw {
            row,
            adjustments: self.adjustments(span, &span.tokens[..=position]),
            allowed: match span.allowed.get(position + 1 - span.known) {
                Some(Next::Among(tokens)) => Some(tokens.clone()),
                _ => None,
            },
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            chance: uniform(sampling.seed, position),
        }
    }

    fn adjustments(&mut self, span: &Span<'_>, before: &[Token]) -> Vec<Adjustment> {
        let (sampling, places) = (span.sampling, &mut self.places);
        let mut adjustments: Vec<Adjustment> = Vec::new();
        let mut adjust = |token: Token, penalty: f32, bias: f32| {
            places.resize(places.len().max(token.index() + 1), 0);
            match adjustments
                .get_mut(places[token.index()])
                .filter(|known| known.token == token.0)
            {
                Some(known) => known.bias += bias,
                None => {
                    places[token.index()] = adjustments.len();
                    adjustments.push(Adjustment {
                        token: token.0,
                        penalty,
                        bias,
                    });
                }
            }
        };
        // This comes first, since only a token's first mention sets its penalty.
        let drafted = if span.distinct.is_empty() {
            &[]
        } else {
            &before[span.known..]
        };
        span.distinct
            .iter()
            .chain(drafted)
            .for_each(|&token| adjust(token, sampling.repetition_penalty, 0.0));
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            before[span.prompt_len..].clone_into(&mut self.generated);
            self.generated.sort_unstable();
            for run in self.generated.chunk_by(Token::eq) {
                adjust(
                    run[0],
                    1.0,
                    -sampling.presence_penalty - sampling.frequency_penalty * run.len() as f32,
                );
            }
        }
        sampling
            .logit_bias
            .iter()
            .for_each(|&(token, bias)| adjust(token, 1.0, bias));
        adjustments
    }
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
