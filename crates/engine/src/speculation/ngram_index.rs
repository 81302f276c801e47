//! Finds where the last tokens of a sequence have occurred before, with the hash chains that LZ77
//! compressors use.

use std::ops::RangeInclusive;

use reflexd_step::Token;

/// The lengths of the n-grams that are hashed, in the order in which they are tried. A long one
/// finds the right position among the many that end in the same indentation.
const NGRAM_LENS: [usize; 3] = [12, 4, 2];

/// Only this many of the latest positions with a hash are compared.
const MAX_CANDIDATES: usize = 8;

/// A comparison looks back over at most this many tokens.
const MAX_MATCH_LEN: usize = 32;

/// The sizes that the hash table may have, as powers of two.
const TABLE_BITS: RangeInclusive<u32> = 10..=20;

/// A position in the indexed tokens, and how many tokens before it match. The longer match sorts
/// higher, and then the later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Occurrence {
    pub(super) len: usize,
    pub(super) end: usize,
}

/// Indexes each position of some tokens by the n-grams that end before it. There is one set of
/// chains for each length of n-gram, and position 0 ends a chain.
pub(super) struct NgramIndex {
    bits: u32,
    /// For each hash, the latest position that has it.
    heads: Vec<[u32; NGRAM_LENS.len()]>,
    /// For each position, the one before it with the same hash.
    previous: Vec<[u32; NGRAM_LENS.len()]>,
}

impl NgramIndex {
    /// The index takes more tokens than expected too, but then finds fewer matches.
    pub(super) fn new(expected_tokens: usize) -> Self {
        let bits = expected_tokens.max(1).ilog2();
        let bits = bits.clamp(*TABLE_BITS.start(), *TABLE_BITS.end());
        Self {
            bits,
            heads: vec![[0; NGRAM_LENS.len()]; 1 << bits],
            previous: Vec::new(),
        }
    }

    /// Indexes what `tokens` has gained since the last call. A search finds those positions only if
    /// it has the same `salt`, or by a collision.
    pub(super) fn extend(&mut self, tokens: &[Token], salt: u64) {
        for end in self.previous.len()..tokens.len() {
            let buckets = self.buckets(&tokens[..end], salt);
            let mut links = [0; NGRAM_LENS.len()];
            for (ngram, bucket) in buckets.into_iter().enumerate() {
                links[ngram] = self.heads[bucket][ngram];
                self.heads[bucket][ngram] = end as u32;
            }
            self.previous.push(links);
        }
    }

    /// The usable position in the `indexed` tokens with the longest match for the end of `query`.
    /// The latest wins a tie.
    pub(super) fn find(
        &self,
        indexed: &[Token],
        query: &[Token],
        salt: u64,
        is_usable: impl Fn(usize) -> bool,
    ) -> Option<Occurrence> {
        for (ngram, bucket) in self.buckets(query, salt).into_iter().enumerate() {
            let best = self
                .chain(ngram, bucket)
                .take(MAX_CANDIDATES)
                .map(|end| Occurrence {
                    len: common_suffix_len(&indexed[..end], query),
                    end,
                })
                .filter(|found| found.len >= NGRAM_LENS[ngram] && is_usable(found.end))
                .max();
            if best.is_some() {
                return best;
            }
        }
        None
    }

    /// The positions in one bucket, latest first. `ngram` is an index into `NGRAM_LENS`.
    fn chain(&self, ngram: usize, bucket: usize) -> impl Iterator<Item = usize> {
        let head = self.heads[bucket][ngram] as usize;
        let next = move |&position: &usize| Some(self.previous.get(position)?[ngram] as usize);
        std::iter::successors(Some(head), next).take_while(|&position| position > 0)
    }

    /// The bucket of each n-gram that `tokens` ends in.
    fn buckets(&self, tokens: &[Token], salt: u64) -> [usize; NGRAM_LENS.len()] {
        NGRAM_LENS.map(|len| {
            let ngram = &tokens[tokens.len().saturating_sub(len)..];
            (hash_ngram(ngram, salt) >> (u64::BITS - self.bits)) as usize
        })
    }
}

fn hash_ngram(ngram: &[Token], salt: u64) -> u64 {
    let mut hash = salt;
    for token in ngram {
        hash = (hash.rotate_left(5) ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
    hash
}

fn common_suffix_len(a: &[Token], b: &[Token]) -> usize {
    let pairs = a.iter().rev().zip(b.iter().rev());
    pairs
        .take(MAX_MATCH_LEN)
        .take_while(|(a, b)| a == b)
        .count()
}

#[cfg(test)]
mod tests {
    use reflexd_step::Token;

    use super::{NgramIndex, Occurrence};

    /// Looks in a text for its own end, with a token for each byte.
    fn find(text: &str) -> Option<Occurrence> {
        let tokens: Vec<Token> = text.bytes().map(|byte| Token(byte.into())).collect();
        let mut index = NgramIndex::new(0);
        index.extend(&tokens, 0);
        index.find(&tokens, &tokens, 0, |_| true)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(
            find("xab1 ab2 ab3 xab"),
            Some(Occurrence { len: 3, end: 3 })
        );
        assert_eq!(find("1ab 2ab 3ab"), Some(Occurrence { len: 2, end: 7 }));
        for text in ["abcb", "a", ""] {
            assert_eq!(find(text), None);
        }
    }

    #[test]
    fn a_long_match_is_found_behind_many_short_ones() {
        let others = "other;\n    B".repeat(50);
        let text = format!("the first line;\n    A{others}the first line;\n    ");
        assert_eq!(find(&text), Some(Occurrence { len: 20, end: 20 }));
    }
}
