//! Sets of tokens.

use llguidance::toktrie::SimpleVob;
use reflexd_step::Next;

use super::Vocabulary;

impl Vocabulary {
    pub(super) fn all(&self) -> SimpleVob {
        SimpleVob::alloc_ones(self.bytes.len())
    }

    /// A grammar can take over only between tokens. So a token that completes the tag before it must end there.
    pub(super) fn ban_overshoot(&self, rest_of_tag: &[u8], mask: &mut SimpleVob) {
        let overshoots = |bytes: &[u8]| bytes.len() > rest_of_tag.len() && bytes.starts_with(rest_of_tag);
        (0..).zip(&self.bytes).filter(|(_, bytes)| overshoots(bytes)).for_each(|(id, _)| mask.disallow_token(id));
    }

    /// Puts the model's own end tokens in the place of the one that stands for them.
    pub(super) fn next(&self, mut mask: SimpleVob) -> Next {
        let may_end = mask.is_allowed(self.end());
        mask.disallow_token(self.end());
        self.end_tokens.iter().for_each(|token| mask.disallow_token(token.0));
        if mask.is_zero() {
            return Next::End;
        }
        self.end_tokens.iter().for_each(|token| mask.set(token.index(), may_end));
        Next::Among(mask.as_slice().to_vec())
    }
}
