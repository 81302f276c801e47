//! The positions of a sequence at which a later request may want to resume.

use std::collections::BTreeMap;
use std::ops::Range;

use reflexd_step::Worth;

#[derive(Debug, Default)]
pub(crate) struct Marks(BTreeMap<usize, Worth>);

impl Marks {
    pub(crate) fn add(&mut self, position: usize, worth: Worth) {
        self.0
            .entry(position)
            .and_modify(|known| *known = worth.max(*known))
            .or_insert(worth);
    }

    pub(crate) fn best_in(&self, positions: Range<usize>) -> Option<Worth> {
        self.0.range(positions).map(|(_, &worth)| worth).max()
    }

    pub(crate) fn has_lasting(&self, positions: Range<usize>) -> bool {
        self.best_in(positions) == Some(Worth::Lasting)
    }

    pub(crate) fn likely_in(&self, positions: Range<usize>) -> impl Iterator<Item = usize> {
        self.0
            .range(positions)
            .filter(|(_, worth)| **worth > Worth::Chance)
            .map(|(&position, _)| position)
    }

    /// Removes those in the range, and returns the best of them.
    pub(crate) fn take(&mut self, positions: Range<usize>) -> Option<Worth> {
        self.0
            .extract_if(positions, |_, _| true)
            .map(|(_, worth)| worth)
            .max()
    }

    /// Where a span should end so that a snapshot can be taken. A mere chance is not worth a further step, so it counts
    /// only near the end of a span that another must follow anyway.
    pub(crate) fn end_of(&self, span: Range<usize>, known: usize) -> usize {
        let inside = self.0.range(span.start + 1..span.end + 1);
        let likely = inside.clone().find(|(_, worth)| **worth > Worth::Chance);
        let handy = inside
            .last()
            .filter(|(at, _)| span.end < known && **at - span.start > span.len() / 2);
        likely.or(handy).map_or(span.end, |(&position, _)| position)
    }
}
