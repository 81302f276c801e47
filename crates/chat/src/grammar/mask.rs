//! Sets of tokens.

use llguidance::toktrie::SimpleVob;
use reflexd_step::{Next, Token};

use super::Vocabulary;

/// A grammar that allows more tokens than this forces none.
const MOST_RIVALS: usize = 128;

impl Vocabulary {
    /// The longest token that each allowed one either starts or starts with.
    ///
    /// llguidance can tell forced bytes too, but without a bound on how many a client's pattern makes it compute.
    pub(super) fn forced(&self, next: &Next) -> Option<Token> {
        let Next::Among(words) = next else {
            return None;
        };
        let filled = (0..).step_by(32).zip(words).filter(|(_, word)| **word != 0);
        let tokens = filled
            .flat_map(|(first, _)| (first..first + 32).map(Token))
            .filter(|&token| next.allows(token));
        let allowed: Vec<Token> = tokens.take(MOST_RIVALS + 1).collect();
        let bytes = |token: &Token| self.bytes.get(token.index()).map_or(&[][..], Vec::as_slice);
        if allowed.len() > MOST_RIVALS || allowed.iter().any(|token| bytes(token).is_empty()) {
            return None;
        }
        let agrees = |token: &&Token| {
            allowed
                .iter()
                .all(|other| bytes(token).iter().zip(bytes(other)).all(|(a, b)| a == b))
        };
        allowed
            .iter()
            .filter(agrees)
            .max_by_key(|token| bytes(token).len())
            .copied()
    }

    pub(super) fn all(&self) -> SimpleVob {
        SimpleVob::alloc_ones(self.bytes.len())
    }

    /// A grammar can take over only between tokens. So a token that completes the tag before it must end there.
    pub(super) fn ban_overshoot(&self, rest_of_tag: &[u8], mask: &mut SimpleVob) {
        let overshoots =
            |bytes: &[u8]| bytes.len() > rest_of_tag.len() && bytes.starts_with(rest_of_tag);
        (0..)
            .zip(&self.bytes)
            .filter(|(_, bytes)| overshoots(bytes))
            .for_each(|(id, _)| mask.disallow_token(id));
    }

    /// Puts the model's own end tokens in the place of the one that stands for them.
    pub(super) fn next(&self, mut mask: SimpleVob) -> Next {
        let may_end = mask.is_allowed(self.end());
        mask.disallow_token(self.end());
        self.end_tokens
            .iter()
            .for_each(|token| mask.disallow_token(token.0));
        if mask.is_zero() {
            return Next::End;
        }
        self.end_tokens
            .iter()
            .for_each(|token| mask.set(token.index(), may_end));
        Next::Among(mask.as_slice().to_vec())
    }
}
