//! The latest replies, from which later ones in the same scope are drafted.

use reflexd_kv_block::BlockHash;
use reflexd_step::Token;

use super::ngram_index::NgramIndex;

/// When the newer segment has this many tokens, the older one is dropped and a new one is begun.
const SEGMENT_TOKENS: usize = 1 << 18;

/// Ends each reply, so that no match runs from one reply into the next.
const SEPARATOR: Token = Token(u32::MAX);

/// All scopes share one history, so that its size does not depend on how many there are. A scope is
/// named by its root hash.
#[derive(Default)]
pub(crate) struct ReplyHistory {
    /// There are at most two, and the newer comes first.
    segments: Vec<Segment>,
}

/// Replies, one after another, with an index over them.
struct Segment {
    tokens: Vec<Token>,
    index: NgramIndex,
    replies: Vec<Reply>,
}

struct Reply {
    /// The position of its separator.
    end: usize,
    scope: BlockHash,
}

/// The tokens that followed an earlier occurrence of a sequence's last `match_len` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Continuation<'a> {
    pub(super) match_len: usize,
    pub(super) tokens: &'a [Token],
}

impl ReplyHistory {
    pub(crate) fn add(&mut self, scope: BlockHash, reply: &[Token]) {
        if self.segments.first().is_none_or(Segment::is_full) {
            self.segments.truncate(1);
            self.segments.insert(0, Segment::new());
        }
        self.segments[0].add(scope, reply);
    }

    /// The rest of the reply that best matches the end of `tokens`. The newer wins a tie.
    pub(super) fn find(&self, scope: BlockHash, tokens: &[Token]) -> Option<Continuation<'_>> {
        self.segments
            .iter()
            .rev()
            .filter_map(|segment| segment.find(scope, tokens))
            .max_by_key(|continuation| continuation.match_len)
    }
}

impl Segment {
    fn new() -> Self {
        Self {
            tokens: Vec::new(),
            index: NgramIndex::new(SEGMENT_TOKENS),
            replies: Vec::new(),
        }
    }

    fn is_full(&self) -> bool {
        self.tokens.len() >= SEGMENT_TOKENS
    }

    fn add(&mut self, scope: BlockHash, reply: &[Token]) {
        self.tokens.extend(reply);
        let end = self.tokens.len();
        self.replies.push(Reply { end, scope });
        self.tokens.push(SEPARATOR);
        self.index.extend(&self.tokens, salt(scope));
    }

    fn find(&self, scope: BlockHash, tokens: &[Token]) -> Option<Continuation<'_>> {
        // Salts may collide, so the scope itself is checked too.
        let is_usable = |position| {
            let reply = self.reply_at(position);
            reply.scope == scope && position < reply.end
        };
        let found = self
            .index
            .find(&self.tokens, tokens, salt(scope), is_usable)?;
        Some(Continuation {
            match_len: found.len,
            tokens: &self.tokens[found.end..self.reply_at(found.end).end],
        })
    }

    fn reply_at(&self, position: usize) -> &Reply {
        let index = self.replies.partition_point(|reply| reply.end < position);
        &self.replies[index]
    }
}

fn salt(scope: BlockHash) -> u64 {
    scope.0 as u64
}

#[cfg(test)]
mod tests {
    use reflexd_step::Token;

    use super::{Continuation, ReplyHistory, SEGMENT_TOKENS};
    use reflexd_kv_block::BlockHash;

    #[test]
    fn scopes_stay_apart_even_if_their_salts_collide() {
        let scope = BlockHash(7);
        let colliding_scope = BlockHash(7 + (1 << 64));
        let reply = [1, 2, 3, 4].map(Token);
        let mut history = ReplyHistory::default();
        history.add(scope, &reply);

        let rest = Continuation {
            match_len: 2,
            tokens: &reply[2..],
        };
        assert_eq!(history.find(scope, &reply[..2]), Some(rest));
        assert_eq!(history.find(colliding_scope, &reply[..2]), None);
        assert_eq!(history.find(scope, &reply), None);
    }

    #[test]
    fn old_replies_make_way() {
        let scope = BlockHash(0);
        let reply = [1, 2, 3].map(Token);
        let mut history = ReplyHistory::default();
        history.add(scope, &reply);

        for is_kept in [true, true, false] {
            history.add(scope, &vec![Token(9); SEGMENT_TOKENS]);
            assert_eq!(history.find(scope, &reply[..2]).is_some(), is_kept);
        }
    }
}
