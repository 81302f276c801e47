//! Cuts a batch's attention into tiles, and splits their pages among enough blocks to fill the chip.

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{Batch, Heads, PAGE_TOKENS, Sequence};

/// A split shorter than this costs more to merge than it saves.
const MIN_SPLIT_PAGES: usize = 2;
const MAX_SPLITS: usize = 256;

/// The floats after each partial result; `Weighting` in `kernels/attention_partial.cuh`.
const WEIGHTING_FLOATS: usize = 4;

/// One of the kernels in `kernels/attention.cu`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub(super) name: &'static str,
    pub(super) padded_head: usize,
    /// The most that a tile holds.
    pub(super) queries: usize,
}

/// For each padded head size, the kernels for decode and for prefill.
pub(super) const KERNELS: [[Kernel; 2]; 4] = {
    const fn kernel(name: &'static str, padded_head: usize, queries: usize) -> Kernel {
        Kernel { name, padded_head, queries }
    }
    [
        [kernel("attend_decode_64", 64, 16), kernel("attend_prefill_64", 64, 128)],
        [kernel("attend_decode_128", 128, 16), kernel("attend_prefill_128", 128, 128)],
        [kernel("attend_decode_256", 256, 16), kernel("attend_prefill_256", 256, 64)],
        [kernel("attend_decode_512", 512, 16), kernel("attend_prefill_512", 512, 32)],
    ]
};

impl Kernel {
    /// The queries, and two pages of keys and values, or one of the widest.
    pub(super) fn shared_bytes(&self) -> usize {
        let pages = if self.padded_head > 256 { 1 } else { 2 };
        (self.queries + pages * 2 * PAGE_TOKENS) * self.padded_head * size_of::<u16>()
    }

    /// What one tile leaves for one split, over all KV heads.
    pub(super) fn partial_bytes(&self, heads: Heads) -> usize {
        self.queries * heads.kv * (self.padded_head + WEIGHTING_FLOATS) * size_of::<f32>()
    }
}

/// As in `kernels/attention.cu`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tile {
    first_query: i32,
    queries: i32,
    page_table: i32,
    position_offset: i32,
    split: i32,
    splits: i32,
    partial_offset: i32,
    padding: i32,
}

/// As in `kernels/attention_merge.cu`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SplitRow {
    row: i32,
    first_partial: i32,
    splits: i32,
}

/// A kernel, and how many of its tiles the chip runs at once. Splitting never makes more than that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub(super) kernel: Kernel,
    pub(super) resident_tiles: usize,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) decode: Vec<Tile>,
    pub(super) prefill: Vec<Tile>,
    pub(super) split_rows: Vec<SplitRow>,
    partials: usize,
}

impl Plan {
    /// `page_tables` has the index of each sequence's table.
    pub(super) fn new(batch: &Batch, page_tables: &[i32], heads: Heads, [decode, prefill]: [Pass; 2]) -> Self {
        let is_decode = |rows: usize| rows == 1 || rows * heads.group() <= decode.kernel.queries;
        let sequences = batch.sequences().iter().zip(page_tables.iter().copied());
        let (short, long): (Vec<_>, Vec<_>) = sequences.partition(|(sequence, _)| is_decode(sequence.rows.len()));
        let mut plan = Self::default();
        plan.decode = plan.cut(batch, &short, heads, decode);
        plan.prefill = plan.cut(batch, &long, heads, prefill);
        plan
    }

    fn cut(&mut self, batch: &Batch, sequences: &[(&Sequence, i32)], heads: Heads, pass: Pass) -> Vec<Tile> {
        let (group, size) = (heads.group(), pass.kernel.queries);
        let tile_count = |sequence: &Sequence| (sequence.rows.len() * group).div_ceil(size);
        let pages =
            |sequence: &Sequence| heads.visible(batch.position(sequence.rows.end - 1)).len().div_ceil(PAGE_TOKENS);
        let work: usize = sequences.iter().map(|(sequence, _)| tile_count(sequence) * pages(sequence)).sum();
        let split_pages = work.div_ceil(pass.resident_tiles).max(MIN_SPLIT_PAGES);

        let mut tiles = Vec::new();
        for &(sequence, page_table) in sequences {
            let (rows, splits) = (sequence.rows.clone(), (pages(sequence) / split_pages).clamp(1, MAX_SPLITS));
            let shared = Tile {
                page_table,
                position_offset: batch.position(rows.start) as i32 - rows.start as i32,
                splits: splits as i32,
                partial_offset: self.partials as i32 - (rows.start * splits) as i32,
                ..Tile::default()
            };
            // Later queries see more pages, so they start first.
            for first in (rows.start * group..rows.end * group).step_by(size).rev() {
                let (first_query, queries) = (first as i32, size.min(rows.end * group - first) as i32);
                tiles.extend((0..shared.splits).map(|split| Tile { first_query, queries, split, ..shared }));
            }
            for row in rows.filter(|_| splits > 1) {
                let first_partial = self.partials as i32;
                self.split_rows.push(SplitRow { row: row as i32, first_partial, splits: shared.splits });
                self.partials += splits;
            }
        }
        tiles
    }
}

#[cfg(test)]
mod tests {
    use reflexd_compute::{Batch, Heads, PAGE_TOKENS};

    use super::{KERNELS, Pass, Plan};

    const LLAMA_8B: Heads = Heads { query: 32, kv: 8, size: 128, window: None };

    /// The blocks of decode and of prefill on an H100, which holds 792 and 264, for spans of (position, tokens).
    fn blocks(spans: &[(usize, usize)]) -> [usize; 2] {
        let mut batch = Batch::default();
        for (index, &(start, len)) in (0..).zip(spans) {
            batch.push(start..start + len, (index * 10_000..).take((start + len).div_ceil(PAGE_TOKENS)));
        }
        let [decode, prefill] = KERNELS[1];
        let passes =
            [(decode, 792), (prefill, 264)].map(|(kernel, blocks)| Pass { kernel, resident_tiles: blocks / 8 });
        let plan = Plan::new(&batch, &vec![0; spans.len()], LLAMA_8B, passes);
        [plan.decode.len() * 8, plan.prefill.len() * 8]
    }

    #[test]
    fn one_long_context_fills_the_chip_in_one_wave() {
        assert!((750..=792).contains(&blocks(&[(100_000, 1)])[0]));
        assert!((240..=264).contains(&blocks(&[(100_000, 20)])[1]));
    }

    #[test]
    fn work_that_fills_the_chip_is_not_split() {
        assert_eq!(blocks(&[(4000, 1); 128]), [128 * 8, 0]);
        assert_eq!(blocks(&[(50, 1), (0, 2048)]), [8, 64 * 8]);
    }
}
