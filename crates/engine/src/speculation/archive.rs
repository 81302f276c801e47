//! The latest replies, from which later ones in the same scope are drafted.

use reflexd_step::Token;

use super::suffixes::Suffixes;
use crate::text::Key;

/// When the newer volume has so many tokens, the older is dropped.
const VOLUME_TOKENS: usize = 1 << 18;

/// Ends each reply, so that no match runs from one into the next.
const SEPARATOR: Token = Token(u32::MAX);

struct Volume {
    tokens: Vec<Token>,
    suffixes: Suffixes,
    /// Where each reply ends, and its scope.
    replies: Vec<(usize, Key)>,
}

/// All scopes share it, so that its size does not depend on how many there are.
#[derive(Default)]
pub(crate) struct Archive(Vec<Volume>);

fn salt(scope: Key) -> u64 {
    scope.0 as u64
}

impl Volume {
    fn reply_at(&self, place: usize) -> (usize, Key) {
        self.replies[self.replies.partition_point(|&(end, _)| end < place)]
    }
}

impl Archive {
    pub(crate) fn add(&mut self, scope: Key, reply: &[Token]) {
        if self
            .0
            .first()
            .is_none_or(|newer| newer.tokens.len() >= VOLUME_TOKENS)
        {
            self.0.truncate(1);
            self.0.insert(
                0,
                Volume {
                    tokens: Vec::new(),
                    suffixes: Suffixes::new(VOLUME_TOKENS),
                    replies: Vec::new(),
                },
            );
        }
        let Volume {
            tokens,
            suffixes,
            replies,
        } = &mut self.0[0];
        tokens.extend(reply);
        replies.push((tokens.len(), scope));
        tokens.push(SEPARATOR);
        suffixes.extend(tokens, salt(scope));
    }

    /// The length of the best match for the end of `text`, and the rest of the reply that has it.
    pub(super) fn find(&self, scope: Key, text: &[Token]) -> Option<(usize, &[Token])> {
        let matches = self.0.iter().rev().filter_map(|volume| {
            let may_use = |place| matches!(volume.reply_at(place), (end, owner) if owner == scope && place < end);
            let found = volume.suffixes.find(&volume.tokens, text, salt(scope), may_use)?;
            Some((found.len, &volume.tokens[found.end..volume.reply_at(found.end).0]))
        });
        matches.max_by_key(|&(len, _)| len)
    }
}

#[cfg(test)]
mod tests {
    use reflexd_step::Token;

    use super::{Archive, VOLUME_TOKENS};
    use crate::text::Key;

    #[test]
    fn scopes_stay_apart_even_if_their_hashes_collide() {
        let (mut archive, reply) = (Archive::default(), [1, 2, 3, 4].map(Token));
        archive.add(Key(7), &reply);
        assert_eq!(archive.find(Key(7), &reply[..2]), Some((2, &reply[2..])));
        assert_eq!(
            [
                archive.find(Key(7 + (1 << 64)), &reply[..2]),
                archive.find(Key(7), &reply)
            ],
            [None; 2]
        );
    }

    #[test]
    fn old_replies_make_way() {
        let (mut archive, reply) = (Archive::default(), [1, 2, 3].map(Token));
        archive.add(Key(0), &reply);
        for is_kept in [true, true, false] {
            archive.add(Key(0), &vec![Token(9); VOLUME_TOKENS]);
            assert_eq!(archive.find(Key(0), &reply[..2]).is_some(), is_kept);
        }
    }
}
