//! Finds where a text's end has occurred before, with the hash chains that LZ77 compressors use.

use reflexd_step::Token;

/// The lengths of the runs that are hashed. A long one finds the right place among the many that end in the same
/// indentation.
const RUNS: [usize; 3] = [12, 4, 2];

/// Only so many of the latest places with a hash are compared, and only so far back.
const CANDIDATES: usize = 8;
pub(super) const LONGEST: usize = 32;

/// Of the tables, in bits.
const SIZES: std::ops::RangeInclusive<u32> = 10..=20;

/// A place in a text, and how many tokens before it match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Occurrence {
    pub(super) len: usize,
    pub(super) end: usize,
}

/// An index of the places in a text that a token follows. Place 0 stands for none.
pub(super) struct Suffixes {
    bits: u32,
    /// For each hash, the last place that has it, and for each place, the one before with the same hash.
    latest: Vec<[u32; RUNS.len()]>,
    earlier: Vec<[u32; RUNS.len()]>,
}

impl Suffixes {
    /// More tokens than expected only make it find less.
    pub(super) fn new(expected_tokens: usize) -> Self {
        let bits = expected_tokens
            .max(1)
            .ilog2()
            .clamp(*SIZES.start(), *SIZES.end());
        Self {
            bits,
            latest: vec![[0; RUNS.len()]; 1 << bits],
            earlier: Vec::new(),
        }
    }

    /// Takes in what `text` has gained. It is found only with the same `salt`, or by chance.
    pub(super) fn extend(&mut self, text: &[Token], salt: u64) {
        for end in self.earlier.len()..text.len() {
            let buckets = self.buckets(&text[..end], salt);
            let link =
                |run: usize| std::mem::replace(&mut self.latest[buckets[run]][run], end as u32);
            self.earlier.push(std::array::from_fn(link));
        }
    }

    /// The place in `text` with the longest match for the end of `wanted`, and the latest of equals.
    pub(super) fn find(
        &self,
        text: &[Token],
        wanted: &[Token],
        salt: u64,
        may_use: impl Fn(usize) -> bool,
    ) -> Option<Occurrence> {
        let occurrence = |end: usize| {
            let pairs = text[..end]
                .iter()
                .rev()
                .zip(wanted.iter().rev())
                .take(LONGEST);
            Occurrence {
                len: pairs.take_while(|(a, b)| a == b).count(),
                end,
            }
        };
        self.buckets(wanted, salt)
            .into_iter()
            .enumerate()
            .find_map(|(run, bucket)| {
                let chain = std::iter::successors(Some(self.latest[bucket][run]), |&end| {
                    Some(self.earlier.get(end as usize)?[run])
                });
                let candidates = chain
                    .take_while(|&end| end > 0)
                    .take(CANDIDATES)
                    .map(|end| occurrence(end as usize));
                candidates
                    .filter(|found| found.len >= RUNS[run] && may_use(found.end))
                    .max()
            })
    }

    fn buckets(&self, text: &[Token], salt: u64) -> [usize; RUNS.len()] {
        let mix = |hash: u64, token: &Token| {
            (hash.rotate_left(5) ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        RUNS.map(|run| {
            (text[text.len().saturating_sub(run)..]
                .iter()
                .fold(salt, mix)
                >> (64 - self.bits)) as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use reflexd_step::Token;

    use super::{Occurrence, Suffixes};

    fn find(text: &str) -> Option<Occurrence> {
        let (text, mut suffixes): (Vec<Token>, _) = (
            text.bytes().map(|byte| Token(byte.into())).collect(),
            Suffixes::new(0),
        );
        suffixes.extend(&text, 0);
        suffixes.find(&text, &text, 0, |_| true)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(
            find("xab1 ab2 ab3 xab"),
            Some(Occurrence { len: 3, end: 3 })
        );
        assert_eq!(find("1ab 2ab 3ab"), Some(Occurrence { len: 2, end: 7 }));
        assert_eq!([find("abcb"), find("a"), find("")], [None; 3]);
    }

    #[test]
    fn a_long_match_is_found_behind_many_short_ones() {
        let text = format!(
            "the first line;\n    A{}the first line;\n    ",
            "other;\n    B".repeat(50)
        );
        assert_eq!(find(&text), Some(Occurrence { len: 20, end: 20 }));
    }
}
