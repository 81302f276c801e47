//! Turns a request's penalties and logit biases into one adjustment for each token that they touch.

use reflexd_compute::Adjustment;
use reflexd_step::{Span, Token};

/// The repetition penalty that leaves a logit as it is.
const NO_PENALTY: f32 = 1.0;

/// It holds only scratch memory.
#[derive(Default)]
pub(super) struct Penalties {
    /// For each token, the index that its adjustment last had. This is never cleared, since a stale
    /// index points past the end or at another token's adjustment.
    indices: Vec<usize>,
    generated: Vec<Token>,
}

struct AdjustmentList<'a> {
    list: Vec<Adjustment>,
    indices: &'a mut Vec<usize>,
}

impl Penalties {
    /// Returns the adjustments for the draw of the token after `position`.
    pub(super) fn adjustments(&mut self, span: &Span<'_>, position: usize) -> Vec<Adjustment> {
        let sampling = span.sampling;
        let history = &span.tokens[..=position];
        let mut adjustments = AdjustmentList {
            list: Vec::new(),
            indices: &mut self.indices,
        };

        // The repetition penalty comes first, since only a token's first entry sets its penalty.
        // `distinct_tokens` is empty if the request has no such penalty.
        if !span.distinct_tokens.is_empty() {
            let drafted = &history[span.known_len..];
            for &token in span.distinct_tokens.iter().chain(drafted) {
                adjustments.add(token, sampling.repetition_penalty, 0.0);
            }
        }

        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            history[span.prompt_len..].clone_into(&mut self.generated);
            self.generated.sort_unstable();
            for repeats in self.generated.chunk_by(Token::eq) {
                let count = repeats.len() as f32;
                let bias = -sampling.presence_penalty - sampling.frequency_penalty * count;
                adjustments.add(repeats[0], NO_PENALTY, bias);
            }
        }

        for &(token, bias) in &sampling.logit_bias {
            adjustments.add(token, NO_PENALTY, bias);
        }
        adjustments.list
    }
}

impl AdjustmentList<'_> {
    /// A token that is in the list already keeps its penalty, and its biases add up.
    fn add(&mut self, token: Token, penalty: f32, bias: f32) {
        if self.indices.len() <= token.index() {
            self.indices.resize(token.index() + 1, 0);
        }
        let index = &mut self.indices[token.index()];

        if let Some(adjustment) = self.list.get_mut(*index)
            && adjustment.token == token.0
        {
            adjustment.bias += bias;
            return;
        }
        *index = self.list.len();
        self.list.push(Adjustment {
            token: token.0,
            penalty,
            bias,
        });
    }
}
