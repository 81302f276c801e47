//! A sequence's tokens, with a chain of hashes that names each prefix of whole pages.

use std::ops::{Deref, Range};

use reflexd_step::{Scope, Token};

use crate::store::{Block, Pool};

/// Stands for a model, a scope and a prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u128);

impl Key {
    pub fn from_hash(hash: blake3::Hash) -> Self {
        Self(u128::from_le_bytes(std::array::from_fn(|index| {
            hash.as_bytes()[index]
        })))
    }

    /// The key of no tokens.
    pub(crate) fn root(model: Self, scope: Scope) -> Self {
        model.and(scope.0.into_iter(), "scope")
    }

    fn followed_by(self, tokens: &[Token]) -> Self {
        self.and(
            tokens.iter().flat_map(|token| token.0.to_le_bytes()),
            "token",
        )
    }

    fn and(self, bytes: impl Iterator<Item = u8>, kind: &str) -> Self {
        let mut input = [&self.0.to_le_bytes()[..], kind.as_bytes()].concat();
        input.extend(bytes);
        Self::from_hash(blake3::hash(&input))
    }
}

pub(crate) struct Text {
    tokens: Vec<Token>,
    /// The root, and then one for each full page.
    keys: Vec<Key>,
    page_tokens: usize,
}

impl Deref for Text {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        &self.tokens
    }
}

impl Text {
    pub(crate) fn new(root: Key, tokens: Vec<Token>, page_tokens: usize) -> Self {
        let mut keys = vec![root];
        for (index, page) in tokens.chunks_exact(page_tokens).enumerate() {
            keys.push(keys[index].followed_by(page));
        }
        Self {
            tokens,
            keys,
            page_tokens,
        }
    }

    pub(crate) fn push(&mut self, token: Token) {
        self.tokens.push(token);
        if self.len().is_multiple_of(self.page_tokens) {
            let before = self.keys.len() - 1;
            self.keys
                .push(self.keys[before].followed_by(&self.tokens[before * self.page_tokens..]));
        }
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.keys.truncate(len / self.page_tokens + 1);
    }

    pub(crate) fn root(&self) -> Key {
        self.keys[0]
    }

    /// The key of its first so many pages.
    pub(crate) fn key(&self, pages: usize) -> Key {
        self.keys[pages]
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = Block> {
        (0..self.keys.len() - 1).map(|index| self.page(Pool::Pages, index))
    }

    pub(crate) fn page(&self, pool: Pool, index: usize) -> Block {
        self.block(
            pool,
            index * self.page_tokens..(index + 1) * self.page_tokens,
            self.keys[index + 1],
        )
    }

    /// What follows the last full page of the first `len` tokens, which may be nothing.
    pub(crate) fn tail(&self, pool: Pool, len: usize) -> Block {
        let positions = len - len % self.page_tokens..len;
        self.block(
            pool,
            positions.clone(),
            self.keys[len / self.page_tokens].followed_by(&self.tokens[positions]),
        )
    }

    fn block(&self, pool: Pool, positions: Range<usize>, key: Key) -> Block {
        let parent = self.keys[positions.start / self.page_tokens];
        Block {
            parent,
            pool,
            tokens: positions.len() as u32,
            key,
            start: positions.start as u32,
        }
    }

    /// The length of the prefix that they can share, found without a walk over it.
    pub(crate) fn shared_with(&self, other: &Self) -> usize {
        let mut candidates = 0..self.keys.len().min(other.keys.len());
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            let agree = self.keys[middle] == other.keys[middle];
            candidates = if agree {
                middle + 1..candidates.end
            } else {
                candidates.start..middle
            };
        }
        let Some(pages) = candidates.start.checked_sub(1) else {
            return 0;
        };
        let start = pages * self.page_tokens;
        start + common_prefix(&self[start..], &other[start..])
    }
}

pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    if a == b {
        a.len()
    } else {
        a.iter().zip(b).take_while(|(a, b)| a == b).count()
    }
}
