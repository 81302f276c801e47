//! Where each row of a step sits: its sequence, its position, its KV pages and its recurrent state.

use std::ops::Range;
use std::sync::OnceLock;

use crate::{Heads, PAGE_TOKENS};

/// Runs of consecutive tokens from several sequences, laid end to end. Reused from step to step.
#[derive(Debug, Default)]
pub struct Batch {
    sequences: Vec<Sequence>,
    page_tables: Vec<u32>,
    /// For each row, its position and its sequence.
    slots: Vec<(usize, usize)>,
    written_pages: [Vec<u32>; 2],
    by_prefix: OnceLock<Vec<Neighbour>>,
}

/// A sequence's index, and how many of its first pages the one before it in some order has too.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub sequence: usize,
    pub shared_pages: usize,
}

#[derive(Debug)]
pub struct Sequence {
    pub rows: Range<usize>,
    pub state: StateSlots,
    /// For the layers that see the whole context, and for those with a window.
    page_tables: [Range<usize>; 2],
}

/// Where a sequence's recurrent state is before a step and after it. Nothing else in the step uses the latter.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateSlots {
    /// `None` at the sequence's start.
    pub from: Option<u32>,
    pub to: u32,
}

impl Batch {
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.page_tables.clear();
        self.slots.clear();
        self.by_prefix.take();
        self.written_pages.iter_mut().for_each(Vec::clear);
    }

    /// Adds a row for each of `positions`. `pages` covers the sequence from its start, and serves all layers.
    ///
    /// Panics if a page would be written twice, since kernels store the rows in parallel.
    pub fn push(&mut self, positions: Range<usize>, pages: impl IntoIterator<Item = u32>) {
        let (first_row, table) = (self.slots.len(), self.add_table(0, &positions, pages));
        self.slots
            .extend(positions.map(|position| (position, self.sequences.len())));
        self.by_prefix.take();
        let page_tables = [table.clone(), table];
        self.sequences.push(Sequence {
            rows: first_row..self.rows(),
            state: StateSlots::default(),
            page_tables,
        });
    }

    /// Gives the newest sequence other pages for the layers with a window. Those before the window are not read.
    pub fn set_window_pages(&mut self, pages: impl IntoIterator<Item = u32>) {
        let rows = self.newest().rows.clone();
        let positions = self.position(rows.start)..self.position(rows.start) + rows.len();
        self.newest().page_tables[1] = self.add_table(1, &positions, pages);
    }

    pub fn set_state(&mut self, state: StateSlots) {
        self.newest().state = state;
    }

    fn newest(&mut self) -> &mut Sequence {
        self.sequences
            .last_mut()
            .expect("a sequence has been pushed")
    }

    fn add_table(
        &mut self,
        kind: usize,
        written: &Range<usize>,
        pages: impl IntoIterator<Item = u32>,
    ) -> Range<usize> {
        let first = self.page_tables.len();
        self.page_tables.extend(pages);
        for &page in &self.page_tables[first..]
            [written.start / PAGE_TOKENS..written.end.div_ceil(PAGE_TOKENS)]
        {
            assert!(
                !self.written_pages[kind].contains(&page),
                "a batch writes page {page} twice"
            );
            self.written_pages[kind].push(page);
        }
        first..self.page_tables.len()
    }

    pub fn rows(&self) -> usize {
        self.slots.len()
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// The sequences, with those that start on the same pages side by side. Pages that the step writes do not count,
    /// and nor do those of layers with a window.
    pub fn by_prefix(&self) -> &[Neighbour] {
        let read_only = |index: usize| {
            let Sequence {
                rows,
                page_tables: [table, _],
                ..
            } = &self.sequences[index];
            let first = self.slots[rows.clone()]
                .first()
                .map_or(0, |&(position, _)| position);
            &self.page_tables[table.clone()][..first / PAGE_TOKENS]
        };
        self.by_prefix.get_or_init(|| {
            let mut order: Vec<usize> = (0..self.sequences.len()).collect();
            order.sort_by_key(|&index| read_only(index));
            let before =
                std::iter::once(&[][..]).chain(order.iter().map(|&index| read_only(index)));
            let neighbour = |(&sequence, before): (&usize, &[u32])| {
                let shared_pages = read_only(sequence)
                    .iter()
                    .zip(before)
                    .take_while(|(a, b)| a == b)
                    .count();
                Neighbour {
                    sequence,
                    shared_pages,
                }
            };
            order.iter().zip(before).map(neighbour).collect()
        })
    }

    pub fn sequence_of(&self, row: usize) -> &Sequence {
        &self.sequences[self.slots[row].1]
    }

    /// For a layer of this shape.
    pub fn page_table(&self, sequence: &Sequence, heads: Heads) -> &[u32] {
        &self.page_tables[sequence.page_tables[usize::from(heads.window.is_some())].clone()]
    }

    pub fn position(&self, row: usize) -> usize {
        self.slots[row].0
    }

    pub fn page(&self, row: usize, heads: Heads) -> u32 {
        self.page_table(self.sequence_of(row), heads)[self.position(row) / PAGE_TOKENS]
    }
}
