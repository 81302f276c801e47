//! Makes up the tokens of a prompt that is known only by the ids of its blocks.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;

use crate::client::PLAIN_TOKENS;

/// Tells a trace from all others in a run. It seeds tokens, so how it hashes is part of the
/// workload.
#[derive(Clone, Copy, Hash)]
pub(super) struct TraceId([usize; 2]);

impl TraceId {
    pub(super) fn new(file_index: usize, index_in_file: usize) -> Self {
        Self([file_index, index_in_file])
    }
}

pub(super) struct BlockPrompt {
    pub(super) trace: TraceId,
    pub(super) index_in_trace: usize,
    /// Equal ids stand for equal blocks only within this trace. With `None`, they do in all.
    pub(super) id_scope: Option<TraceId>,
    pub(super) block_ids: Vec<u64>,
    pub(super) block_tokens: usize,
    pub(super) total_tokens: usize,
}

impl BlockPrompt {
    /// Equal blocks get equal tokens, and the tokens after the last block match no other request's.
    /// All lengths are divided by `shrink`, and another `salt` gives other tokens throughout.
    pub(super) fn tokens(&self, shrink: usize, salt: u64) -> Vec<u32> {
        let total = self.total_tokens.div_ceil(shrink);
        let mut tokens = Vec::with_capacity(total);
        for (index, id) in self.block_ids.iter().enumerate() {
            let block_end = (index + 1) * self.block_tokens / shrink;
            fill_to(&mut tokens, block_end.min(total), (salt, self.id_scope, id));
        }
        fill_to(&mut tokens, total, (salt, self.trace, self.index_in_trace));
        tokens
    }
}

/// Appends tokens that depend only on `seed`, until there are `len`.
fn fill_to(tokens: &mut Vec<u32>, len: usize, seed: impl Hash) {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    let mut random = Rng::with_seed(hasher.finish());
    tokens.resize_with(len, || random.u32(PLAIN_TOKENS));
}
