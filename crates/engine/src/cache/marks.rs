//! The positions of a sequence at which a later request may want to resume. Snapshots and windows
//! are kept at them.

use std::collections::BTreeMap;
use std::ops::Range;

use reflexd_step::Worth;

/// A snapshot also serves the marks up to this many tokens after it, each of which would otherwise
/// cost a step. A restore that gains no more tokens than this is not made either.
pub(super) const NEAR_TOKENS: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Marks(BTreeMap<usize, Worth>);

impl Marks {
    /// A position that is marked twice keeps the higher worth.
    pub(crate) fn add(&mut self, position: usize, worth: Worth) {
        let known = self.0.entry(position).or_insert(worth);
        *known = worth.max(*known);
    }

    pub(super) fn best_in(&self, positions: Range<usize>) -> Option<Worth> {
        self.0.range(positions).map(|(_, &worth)| worth).max()
    }

    pub(super) fn has_lasting(&self, positions: Range<usize>) -> bool {
        self.best_in(positions) == Some(Worth::Lasting)
    }

    /// The positions in the range at which a request is likely to resume.
    pub(super) fn likely_in(&self, positions: Range<usize>) -> impl Iterator<Item = usize> {
        self.0
            .range(positions)
            .filter(|&(_, &worth)| worth > Worth::Unlikely)
            .map(|(&position, _)| position)
    }

    /// Removes the marks in the range, and returns the best worth among them.
    pub(super) fn take(&mut self, positions: Range<usize>) -> Option<Worth> {
        self.0
            .extract_if(positions, |_, _| true)
            .map(|(_, worth)| worth)
            .max()
    }

    /// Removes the marks that the snapshot which a sequence resumes from also serves, and returns
    /// what that snapshot is worth.
    pub(super) fn take_served_by_snapshot(&mut self, position: usize) -> Worth {
        let served = position..position + NEAR_TOKENS + 1;
        self.take(served).unwrap_or(Worth::NextTurn)
    }

    /// Where a span should end so that a snapshot can be taken. Its sequence has `known_len`
    /// tokens.
    pub(super) fn span_end(&self, span: Range<usize>, known_len: usize) -> usize {
        let possible_ends = span.start + 1..span.end + 1;
        if let Some(position) = self.likely_in(possible_ends.clone()).next() {
            return position;
        }

        // An unlikely mark is not worth a further step. So it counts only in the second half of a
        // span that another span must follow anyway.
        if span.end < known_len
            && let Some((&position, _)) = self.0.range(possible_ends).next_back()
            && position - span.start > span.len() / 2
        {
            return position;
        }
        span.end
    }
}
