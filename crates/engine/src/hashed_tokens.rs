//! A sequence's tokens, with a chain of block hashes that names each prefix of full pages.
//!
//! The disk's files are named by these hashes, so any change to how they are computed turns all
//! that users have stored into misses.

use std::ops::{Deref, Range};

use reflexd_step::{Adapter, Scope, Token};

use reflexd_kv_block::{Block, BlockHash, Pool};

/// The start of a chain, which is the hash of no tokens.
pub(crate) fn root_hash(model_hash: BlockHash, scope: Scope) -> BlockHash {
    chain_hash(model_hash, "scope", scope.0.into_iter())
}

/// The start of a chain whose tokens are computed with an adapter.
pub(crate) fn adapted_root_hash(root_hash: BlockHash, adapter: &Adapter) -> BlockHash {
    chain_hash(root_hash, "adapter", adapter.digest.into_iter())
}

fn hash_tokens(parent_hash: BlockHash, tokens: &[Token]) -> BlockHash {
    let bytes = tokens.iter().flat_map(|token| token.0.to_le_bytes());
    chain_hash(parent_hash, "token", bytes)
}

/// The `domain` keeps the hash of a scope apart from that of tokens with the same bytes.
fn chain_hash(parent_hash: BlockHash, domain: &str, bytes: impl Iterator<Item = u8>) -> BlockHash {
    let mut input = [&parent_hash.0.to_le_bytes()[..], domain.as_bytes()].concat();
    input.extend(bytes);
    BlockHash::from_hash(blake3::hash(&input))
}

pub(crate) struct HashedTokens {
    tokens: Vec<Token>,
    /// The root hash, and then one hash for each full page.
    hashes: Vec<BlockHash>,
    page_tokens: usize,
}

impl Deref for HashedTokens {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        &self.tokens
    }
}

impl HashedTokens {
    pub(crate) fn new(root: BlockHash, tokens: Vec<Token>, page_tokens: usize) -> Self {
        let mut hashes = vec![root];
        for (index, page) in tokens.chunks_exact(page_tokens).enumerate() {
            hashes.push(hash_tokens(hashes[index], page));
        }
        Self {
            tokens,
            hashes,
            page_tokens,
        }
    }

    pub(crate) fn push(&mut self, token: Token) {
        self.tokens.push(token);
        if self.len().is_multiple_of(self.page_tokens) {
            let index = self.hashes.len() - 1;
            let page = &self.tokens[index * self.page_tokens..];
            self.hashes.push(hash_tokens(self.hashes[index], page));
        }
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.hashes.truncate(len / self.page_tokens + 1);
    }

    pub(crate) fn root(&self) -> BlockHash {
        self.hashes[0]
    }

    /// The hash of the first `num_pages` pages.
    pub(crate) fn prefix_hash(&self, num_pages: usize) -> BlockHash {
        self.hashes[num_pages]
    }

    /// The blocks of all full pages, in the main pool.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        (0..self.hashes.len() - 1).map(|index| self.block(Pool::Pages, index))
    }

    /// The block of the full page at `index`.
    pub(crate) fn block(&self, pool: Pool, index: usize) -> Block {
        let positions = index * self.page_tokens..(index + 1) * self.page_tokens;
        self.block_at(pool, positions, self.hashes[index + 1])
    }

    /// The block of what follows the last full page of the first `len` tokens. It may be empty.
    pub(crate) fn tail_block(&self, pool: Pool, len: usize) -> Block {
        let full_pages = len / self.page_tokens;
        let positions = full_pages * self.page_tokens..len;
        let hash = hash_tokens(self.hashes[full_pages], &self.tokens[positions.clone()]);
        self.block_at(pool, positions, hash)
    }

    fn block_at(&self, pool: Pool, positions: Range<usize>, hash: BlockHash) -> Block {
        Block {
            parent_hash: self.hashes[positions.start / self.page_tokens],
            pool,
            num_tokens: positions.len() as u32,
            hash,
            start: positions.start as u32,
        }
    }

    /// The length of the prefix that two sequences can share. It is found by a binary search over
    /// their hashes, which is far quicker than comparing a long prefix token by token.
    pub(crate) fn shared_prefix_len(&self, other: &Self) -> usize {
        let mut low = 0;
        let mut high = self.hashes.len().min(other.hashes.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.hashes[middle] == other.hashes[middle] {
                low = middle + 1;
            } else {
                high = middle;
            }
        }

        // If even the roots differ, the sequences are in different scopes.
        let Some(shared_pages) = low.checked_sub(1) else {
            return 0;
        };
        let start = shared_pages * self.page_tokens;
        start + common_prefix_len(&self[start..], &other[start..])
    }
}

pub(crate) fn common_prefix_len(a: &[Token], b: &[Token]) -> usize {
    if a == b {
        return a.len();
    }
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
