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
        self.sequences
            .iter()
            .flat_map(|&sequence| batch.sequences()[sequence].rows.clone())
    }
}

/// A sequence joins the family before it, unless that would then save fewer reads.
pub(super) fn families(batch: &Batch) -> Vec<Family> {
    let (mut families, mut shared) = (Vec::<Family>::new(), 0);
    for &Neighbour {
        sequence,
        shared_pages,
    } in batch.by_prefix()
    {
        shared = shared_pages.min(shared);
        if batch.sequences()[sequence].rows.len() > MAX_STREAM_ROWS {
            continue;
        }
        let pages = std::mem::replace(&mut shared, usize::MAX);
        let gains = |Family {
                         sequences,
                         pages: before,
                     }: &Family| {
            pages >= MIN_SHARED_PAGES
                && sequences.len() * pages.min(*before) >= (sequences.len() - 1) * before
        };
        // One that shares little must not hold back all that follow it.
        let outgrown = families
            .last_mut()
            .filter(|family| pages / 2 > family.pages);
        if let Some(neighbour) = outgrown.and_then(|family| family.sequences.pop()) {
            families.push(Family {
                sequences: vec![neighbour],
                pages: usize::MAX,
            });
        }
        match families.last_mut().filter(|family| gains(family)) {
            Some(family) => {
                family.sequences.push(sequence);
                family.pages = pages.min(family.pages);
            }
            None => families.push(Family {
                sequences: vec![sequence],
                pages: usize::MAX,
            }),
        }
    }
    families.retain(|family| family.sequences.len() > 1);
    families
}

#[cfg(test)]
mod tests {
    use reflexd_compute::{Batch, PAGE_TOKENS};

    #[test]
    fn a_short_relative_does_not_part_a_long_family() {
        let mut batch = Batch::default();
        for (own, shared) in [(1000, 10), (2000, 100), (3000, 100), (4000, 100)] {
            let position = shared as usize * PAGE_TOKENS;
            batch.push(position..position + 1, (5000..5000 + shared).chain([own]));
        }
        let found: Vec<_> = super::families(&batch)
            .into_iter()
            .map(|each| (each.sequences, each.pages))
            .collect();
        assert_eq!(found, [(vec![1, 2, 3], 100)]);
    }
}
