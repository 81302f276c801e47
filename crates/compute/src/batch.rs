//! Where each row of a step sits: its sequence, its position and its KV page.

use std::ops::Range;

use crate::PAGE_TOKENS;

/// Runs of consecutive tokens from several sequences, laid end to end. Reused from step to step.
#[derive(Debug, Default)]
pub struct Batch {
    sequences: Vec<Sequence>,
    page_tables: Vec<u32>,
    /// For each row, its position and the page that holds it.
    slots: Vec<(usize, u32)>,
    written_pages: Vec<u32>,
}

#[derive(Debug)]
pub struct Sequence {
    pub rows: Range<usize>,
    page_table: Range<usize>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.page_tables.clear();
        self.slots.clear();
        self.written_pages.clear();
    }

    /// Adds a row for each of `positions`. `pages` covers the sequence from its start.
    ///
    /// Panics if a page would be written twice, since kernels store the rows in parallel.
    pub fn push(&mut self, positions: Range<usize>, pages: impl IntoIterator<Item = u32>) {
        let (first_row, first_page) = (self.slots.len(), self.page_tables.len());
        self.page_tables.extend(pages);
        let table = &self.page_tables[first_page..];
        for &page in &table[positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)] {
            assert!(!self.written_pages.contains(&page), "a batch writes page {page} twice");
            self.written_pages.push(page);
        }
        self.slots.extend(positions.map(|position| (position, table[position / PAGE_TOKENS])));
        self.sequences.push(Sequence { rows: first_row..self.rows(), page_table: first_page..self.page_tables.len() });
    }

    pub fn rows(&self) -> usize {
        self.slots.len()
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    pub fn page_table(&self, sequence: &Sequence) -> &[u32] {
        &self.page_tables[sequence.page_table.clone()]
    }

    pub fn position(&self, row: usize) -> usize {
        self.slots[row].0
    }

    pub fn page(&self, row: usize) -> u32 {
        self.slots[row].1
    }
}
