//! Finds the sequences of a batch that should read their shared first pages together, as in cascade
//! attention.

use reflexd_compute::Batch;

/// Sharing fewer pages saves less than it costs to merge the results.
const MIN_SHARED_PAGES: usize = 8;

/// A span with more rows comes from a prompt. It keeps the chip busy with arithmetic, so it gains
/// nothing from shared reads.
pub(super) const MAX_STREAM_ROWS: usize = 32;

/// Sequences whose first `pages` pages are the same.
pub(super) struct PrefixGroup {
    pub(super) sequences: Vec<usize>,
    pub(super) pages: usize,
}

impl PrefixGroup {
    fn of_one(sequence: usize) -> Self {
        Self {
            sequences: vec![sequence],
            pages: usize::MAX,
        }
    }

    /// Whether the group saves at least as many reads with a new member that shares `pages` pages.
    fn gains_from(&self, pages: usize) -> bool {
        let members = self.sequences.len();
        pages >= MIN_SHARED_PAGES && members * pages.min(self.pages) >= (members - 1) * self.pages
    }

    pub(super) fn rows(&self, batch: &Batch) -> impl Iterator<Item = usize> {
        self.sequences
            .iter()
            .flat_map(|&sequence| batch.sequences()[sequence].rows.clone())
    }
}

/// A sequence joins the group before it, unless that would then save fewer reads.
pub(super) fn prefix_groups(batch: &Batch) -> Vec<PrefixGroup> {
    let mut groups: Vec<PrefixGroup> = Vec::new();
    // This counts the pages in common with the last sequence that was not skipped.
    let mut shared = 0;
    for neighbour in batch.by_prefix() {
        let sequence = neighbour.sequence;
        shared = neighbour.shared_pages.min(shared);
        if batch.sequences()[sequence].rows.len() > MAX_STREAM_ROWS {
            continue;
        }
        let pages = shared;
        shared = usize::MAX;

        // A group that shares little must not hold back those that follow it. So its last member
        // starts a new group if it shares far more with this sequence.
        if let Some(group) = groups.last_mut()
            && pages / 2 > group.pages
            && let Some(last_member) = group.sequences.pop()
        {
            groups.push(PrefixGroup::of_one(last_member));
        }

        if let Some(group) = groups.last_mut()
            && group.gains_from(pages)
        {
            group.sequences.push(sequence);
            group.pages = pages.min(group.pages);
        } else {
            groups.push(PrefixGroup::of_one(sequence));
        }
    }
    groups.retain(|group| group.sequences.len() > 1);
    groups
}

#[cfg(test)]
mod tests {
    use reflexd_compute::{Batch, PAGE_TOKENS};

    #[test]
    fn a_sequence_that_shares_little_does_not_split_a_group_that_shares_much() {
        let mut batch = Batch::default();
        for (own, shared) in [(1000, 10), (2000, 100), (3000, 100), (4000, 100)] {
            let position = shared as usize * PAGE_TOKENS;
            batch.push(position..position + 1, (5000..5000 + shared).chain([own]));
        }
        let found: Vec<_> = super::prefix_groups(&batch)
            .into_iter()
            .map(|group| (group.sequences, group.pages))
            .collect();
        assert_eq!(found, [(vec![1, 2, 3], 100)]);
    }
}
