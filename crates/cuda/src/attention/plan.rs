//! Cuts a batch's attention into tiles, and splits their pages among enough blocks to fill the chip.

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{Batch, Heads, PAGE_TOKENS};

use super::families::{Family, families};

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
        Kernel {
            name,
            padded_head,
            queries,
        }
    }
    [
        [
            kernel("attend_decode_64", 64, 16),
            kernel("attend_prefill_64", 64, 128),
        ],
        [
            kernel("attend_decode_128", 128, 16),
            kernel("attend_prefill_128", 128, 128),
        ],
        [
            kernel("attend_decode_256", 256, 16),
            kernel("attend_prefill_256", 256, 64),
        ],
        [
            kernel("attend_decode_512", 512, 16),
            kernel("attend_prefill_512", 512, 32),
        ],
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
        self.queries * heads.kv * self.query_partial_bytes()
    }

    pub(super) fn query_partial_bytes(&self) -> usize {
        (self.padded_head + WEIGHTING_FLOATS) * size_of::<f32>()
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
    row_partials: i32,
    first_page: i32,
    members: i32,
    padding: [i32; 2],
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
    /// For decode, and for prefill.
    pub(super) tiles: [Vec<Tile>; 2],
    pub(super) split_rows: Vec<SplitRow>,
}

/// Some rows and the pages that they read together: a sequence's own, or a family's.
#[derive(Clone, Copy)]
struct Reading {
    rows: usize,
    pages: usize,
    pass: usize,
    splits: usize,
}

/// The room of the scratch memory and the kernels of a shape.
#[derive(Clone, Copy)]
pub(super) struct Means {
    pub(super) passes: [Pass; 2],
    /// For so many partial results of a whole row.
    pub(super) partials: usize,
}

/// A batch's readings, before their tiles and partial results have places.
struct Division {
    families: Vec<Family>,
    /// For each sequence, the index of its family.
    family_of: Vec<Option<usize>>,
    /// One for each sequence, and then one for each family.
    readings: Vec<Reading>,
}

impl Division {
    fn new(batch: &Batch, heads: Heads, passes: [Pass; 2], families: Vec<Family>) -> Self {
        let sequences = batch.sequences();
        let mut family_of = vec![None; sequences.len()];
        for (index, family) in families.iter().enumerate() {
            family
                .sequences
                .iter()
                .for_each(|&sequence| family_of[sequence] = Some(index));
        }
        let own = sequences.iter().zip(&family_of).map(|(sequence, family)| {
            let pages = heads
                .visible(batch.position(sequence.rows.end - 1))
                .len()
                .div_ceil(PAGE_TOKENS);
            (
                sequence.rows.len(),
                pages - family.map_or(0, |family| families[family].pages),
            )
        });
        let reading = |(rows, pages)| {
            let is_prefill = rows > 1 && rows * heads.group() > passes[0].kernel.queries;
            Reading {
                rows,
                pages,
                pass: usize::from(is_prefill),
                splits: 1,
            }
        };
        let shared = families
            .iter()
            .map(|family| (family.rows(batch).count(), family.pages));
        let mut readings: Vec<Reading> = own.chain(shared).map(reading).collect();
        for (
            index,
            Pass {
                kernel,
                resident_tiles,
            },
        ) in passes.into_iter().enumerate()
        {
            let work = |reading: &Reading| {
                (reading.rows * heads.group()).div_ceil(kernel.queries) * reading.pages
            };
            let all: usize = readings
                .iter()
                .filter(|reading| reading.pass == index)
                .map(work)
                .sum();
            let split_pages = all.div_ceil(resident_tiles).max(MIN_SPLIT_PAGES);
            for reading in readings.iter_mut().filter(|reading| reading.pass == index) {
                reading.splits = (reading.pages / split_pages).clamp(1, MAX_SPLITS);
            }
        }
        Self {
            families,
            family_of,
            readings,
        }
    }

    fn row_partials(&self, sequence: usize) -> usize {
        let shared = self.family_of[sequence]
            .map(|family| self.readings[self.family_of.len() + family].splits);
        self.readings[sequence].splits + shared.unwrap_or(0)
    }

    fn partials(&self) -> usize {
        let each = (0..self.family_of.len())
            .map(|sequence| (self.readings[sequence].rows, self.row_partials(sequence)));
        each.filter(|&(_, partials)| partials > 1)
            .map(|(rows, partials)| rows * partials)
            .sum()
    }
}

impl Plan {
    /// `page_tables` has the index of each sequence's table, and `stage` adds another table.
    pub(super) fn new(
        batch: &Batch,
        page_tables: &[i32],
        heads: Heads,
        Means { passes, partials }: Means,
        mut stage: impl FnMut(&[[i32; 2]]) -> i32,
    ) -> Self {
        let shared = heads
            .window
            .is_none()
            .then(|| Division::new(batch, heads, passes, families(batch)));
        // Without families they always fit.
        let division = shared.filter(|shared| shared.partials() <= partials);
        let division = division.unwrap_or_else(|| Division::new(batch, heads, passes, Vec::new()));

        let (mut plan, mut partials) = (Self::default(), 0);
        // For each row, where the partial results of its family go.
        let mut shared_partials = vec![0; batch.rows()];
        for (index, (sequence, &reading)) in
            batch.sequences().iter().zip(&division.readings).enumerate()
        {
            let (rows, row_partials) = (sequence.rows.clone(), division.row_partials(index));
            let tile = Tile {
                page_table: page_tables[index],
                position_offset: batch.position(rows.start) as i32 - rows.start as i32,
                partial_offset: partials as i32 - (rows.start * row_partials) as i32,
                row_partials: row_partials as i32,
                first_page: division.family_of[index]
                    .map_or(0, |family| division.families[family].pages as i32),
                members: -1,
                ..Tile::default()
            };
            plan.cut(tile, rows.start, reading, heads, passes);
            for row in rows.filter(|_| row_partials > 1) {
                plan.split_rows.push(SplitRow {
                    row: row as i32,
                    first_partial: partials as i32,
                    splits: tile.row_partials,
                });
                shared_partials[row] = (partials + reading.splits) as i32;
                partials += row_partials;
            }
        }
        for (family, &reading) in division
            .families
            .iter()
            .zip(&division.readings[page_tables.len()..])
        {
            let members: Vec<[i32; 2]> = family
                .rows(batch)
                .map(|row| [row as i32, shared_partials[row]])
                .collect();
            let tile = Tile {
                page_table: page_tables[family.sequences[0]],
                position_offset: (family.pages * PAGE_TOKENS - 1) as i32,
                members: stage(&members),
                ..Tile::default()
            };
            plan.cut(tile, 0, reading, heads, passes);
        }
        plan
    }

    fn cut(
        &mut self,
        like: Tile,
        first_row: usize,
        reading: Reading,
        heads: Heads,
        passes: [Pass; 2],
    ) {
        let (size, splits) = (passes[reading.pass].kernel.queries, reading.splits as i32);
        let all = first_row * heads.group()..(first_row + reading.rows) * heads.group();
        // Later queries see more pages, so they start first.
        for first in all.clone().step_by(size).rev() {
            let (first_query, queries) = (first as i32, size.min(all.end - first) as i32);
            self.tiles[reading.pass].extend((0..splits).map(|split| Tile {
                first_query,
                queries,
                split,
                splits,
                ..like
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use reflexd_compute::{Batch, Heads, PAGE_TOKENS};

    use super::{KERNELS, Means, Pass, Plan};

    const LLAMA_8B: Heads = Heads {
        query: 32,
        kv: 8,
        size: 128,
        window: None,
    };

    /// The blocks of decode and of prefill on an H100, which holds 792 and 264, for spans of (position, tokens).
    fn blocks(spans: &[(usize, usize)]) -> [usize; 2] {
        plan(spans, 0, usize::MAX)
            .tiles
            .map(|tiles| tiles.len() * 8)
    }

    fn plan(spans: &[(usize, usize)], shared_pages: u32, partials: usize) -> Plan {
        let mut batch = Batch::default();
        for (index, &(start, len)) in (0..).zip(spans) {
            batch.push(
                start..start + len,
                (0..shared_pages)
                    .chain((index + 1) * 10_000..)
                    .take((start + len).div_ceil(PAGE_TOKENS)),
            );
        }
        let [decode, prefill] = KERNELS[1];
        let passes = [(decode, 792), (prefill, 264)].map(|(kernel, blocks)| Pass {
            kernel,
            resident_tiles: blocks / 8,
        });
        Plan::new(
            &batch,
            &vec![0; spans.len()],
            LLAMA_8B,
            Means { passes, partials },
            |_| 0,
        )
    }

    #[test]
    fn agents_read_their_trunk_once_if_there_is_room_for_the_results() {
        for (partials, own_first_page, trunk_tiles) in [(4000, 1000, 32), (100, 0, 0)] {
            let [own, shared] = plan(&[(32_100, 1); 32], 1000, partials).tiles;
            assert!(own.iter().all(|tile| tile.first_page == own_first_page));
            // Each has all queries, and its own share of the pages.
            assert!(
                shared
                    .iter()
                    .zip(0..)
                    .all(|(tile, split)| (tile.queries, tile.split) == (128, split))
            );
            assert_eq!(shared.len(), trunk_tiles);
        }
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
