//! Finds the sequences of a batch that should read their first pages together.

use reflexd_compute::{Batch, Neighbour};

/// Fewer pages save less than merging costs.
const MIN_SHARED_PAGES: usize = 8;

/// A span with more rows keeps the chip busy with arithmetic, and comes from a prompt.
pub(super) const MAX_STREAM_ROWS: usize = 32;

pub(super) struct Family {
    pub(super) sequences: Vec<usize>,
    pub(super) pages: usize,
}

impl Family {
    pub(super) fn rows(&self, batch: &Batch) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(|&sequence| batch.sequences()[sequence].rows.clone())
    }
}

/// A sequence joins the family before it, unless that would then save fewer reads.
pub(super) fn families(batch: &Batch) -> Vec<Family> {
    let (mut families, mut shared) = (Vec::<Family>::new(), 0);
    for &Neighbour { sequence, shared_pages } in batch.by_prefix() {
        shared = shared_pages.min(shared);
        if batch.sequences()[sequence].rows.len() > MAX_STREAM_ROWS {
            continue;
        }
        let pages = std::mem::replace(&mut shared, usize::MAX);
        let gains = |Family { sequences, pages: before }: &Family| {
            pages >= MIN_SHARED_PAGES && sequences.len() * pages.min(*before) >= (sequences.len() - 1) * before
        };
        match families.last_mut().filter(|family| gains(family)) {
            Some(family) => {
                family.sequences.push(sequence);
                family.pages = pages.min(family.pages);
            }
            None => families.push(Family { sequences: vec![sequence], pages: usize::MAX }),
        }
    }
    families.retain(|family| family.sequences.len() > 1);
    families
}
