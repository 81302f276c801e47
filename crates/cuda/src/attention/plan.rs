//! Cuts a batch's attention into tiles, and splits their pages among enough blocks to fill the
//! chip.

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{Batch, Heads, PAGE_TOKENS};

use super::kernels::Kernel;
use super::prefix_groups::{PrefixGroup, prefix_groups};

/// A split shorter than this costs more to merge than it saves.
const MIN_SPLIT_PAGES: usize = 2;
const MAX_SPLITS: usize = 256;

/// The work of one block. This mirrors `Tile` in `kernels/attention.cu`, which explains the fields.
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

/// A row whose partial results must be merged. This mirrors `SplitRow` in
/// `kernels/attention_merge.cu`.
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
    /// The tiles of the decode pass, and those of the prefill pass.
    pub(super) tiles: [Vec<Tile>; 2],
    pub(super) split_rows: Vec<SplitRow>,
}

/// What attention in layers of one shape has to work with.
#[derive(Clone, Copy)]
pub(super) struct Resources {
    /// The decode pass, and the prefill pass.
    pub(super) passes: [Pass; 2],
    /// The scratch memory has room for this many partial results of a whole row.
    pub(super) partials: usize,
}

/// Some rows and the pages that they read together: a sequence's own, or a prefix group's.
#[derive(Clone, Copy)]
struct Work {
    rows: usize,
    pages: usize,
    /// An index into `Resources::passes`.
    pass: usize,
    /// The number of blocks that the pages are split among.
    splits: usize,
}

impl Work {
    fn new(rows: usize, pages: usize, heads: Heads, decode: Kernel) -> Self {
        let is_prefill = rows > 1 && rows * heads.group() > decode.queries;
        Self {
            rows,
            pages,
            pass: usize::from(is_prefill),
            splits: 1,
        }
    }
}

/// Splits the pages of one pass's work so that its tiles just fill the chip.
fn choose_splits(all: &mut [Work], index: usize, pass: Pass, heads: Heads) {
    let mut page_reads = 0;
    for work in all.iter().filter(|work| work.pass == index) {
        let tiles = (work.rows * heads.group()).div_ceil(pass.kernel.queries);
        page_reads += tiles * work.pages;
    }

    let split_pages = page_reads
        .div_ceil(pass.resident_tiles)
        .max(MIN_SPLIT_PAGES);
    for work in all.iter_mut().filter(|work| work.pass == index) {
        work.splits = (work.pages / split_pages).clamp(1, MAX_SPLITS);
    }
}

/// How a batch's work is divided, before its tiles and partial results have places.
struct Partition {
    groups: Vec<PrefixGroup>,
    /// For each sequence, the index of its group.
    group_of: Vec<Option<usize>>,
    /// The work of each sequence, and then that of each group.
    work: Vec<Work>,
}

impl Partition {
    /// Uses prefix groups if the layer has no window and their partial results fit.
    fn choose(batch: &Batch, heads: Heads, resources: Resources) -> Self {
        if heads.window.is_none() {
            let grouped = Self::new(batch, heads, resources.passes, prefix_groups(batch));
            if grouped.partials() <= resources.partials {
                return grouped;
            }
        }
        // Without groups, the partial results always fit.
        Self::new(batch, heads, resources.passes, Vec::new())
    }

    fn new(batch: &Batch, heads: Heads, passes: [Pass; 2], groups: Vec<PrefixGroup>) -> Self {
        let mut group_of = vec![None; batch.sequences().len()];
        for (index, group) in groups.iter().enumerate() {
            for &sequence in &group.sequences {
                group_of[sequence] = Some(index);
            }
        }

        let decode = passes[0].kernel;
        let mut work = Vec::with_capacity(group_of.len() + groups.len());
        for (sequence, group) in batch.sequences().iter().zip(&group_of) {
            let visible = heads.visible(batch.position(sequence.rows.end - 1));
            let shared_pages = group.map_or(0, |group| groups[group].pages);
            let own_pages = visible.len().div_ceil(PAGE_TOKENS) - shared_pages;
            work.push(Work::new(sequence.rows.len(), own_pages, heads, decode));
        }
        for group in &groups {
            work.push(Work::new(
                group.rows(batch).count(),
                group.pages,
                heads,
                decode,
            ));
        }

        for (index, pass) in passes.into_iter().enumerate() {
            choose_splits(&mut work, index, pass, heads);
        }
        Self {
            groups,
            group_of,
            work,
        }
    }

    fn group_work(&self, group: usize) -> Work {
        self.work[self.group_of.len() + group]
    }

    fn shared_pages(&self, sequence: usize) -> usize {
        self.group_of[sequence].map_or(0, |group| self.groups[group].pages)
    }

    /// The number of partial results that each row of a sequence gets.
    fn row_partials(&self, sequence: usize) -> usize {
        let shared = self.group_of[sequence].map_or(0, |group| self.group_work(group).splits);
        self.work[sequence].splits + shared
    }

    /// The number of partial results in the scratch memory. A row with only one writes its output
    /// directly.
    fn partials(&self) -> usize {
        (0..self.group_of.len())
            .filter(|&sequence| self.row_partials(sequence) > 1)
            .map(|sequence| self.work[sequence].rows * self.row_partials(sequence))
            .sum()
    }
}

impl Plan {
    /// `page_tables` has the index of each sequence's staged table. `stage` stages another table
    /// and returns its index.
    pub(super) fn new(
        batch: &Batch,
        page_tables: &[i32],
        heads: Heads,
        resources: Resources,
        mut stage: impl FnMut(&[[i32; 2]]) -> i32,
    ) -> Self {
        let partition = Partition::choose(batch, heads, resources);
        let mut plan = Self::default();
        let mut partials = 0;
        // For each row, this says where the partial results of its group go.
        let mut shared_partials = vec![0; batch.rows()];

        for (index, sequence) in batch.sequences().iter().enumerate() {
            let work = partition.work[index];
            let first_row = sequence.rows.start;
            let row_partials = partition.row_partials(index);
            let template = Tile {
                page_table: page_tables[index],
                position_offset: batch.position(first_row) as i32 - first_row as i32,
                partial_offset: partials as i32 - (first_row * row_partials) as i32,
                row_partials: row_partials as i32,
                first_page: partition.shared_pages(index) as i32,
                members: -1,
                ..Tile::default()
            };
            plan.add_tiles(template, first_row, work, heads, resources.passes);

            if row_partials > 1 {
                for row in sequence.rows.clone() {
                    plan.split_rows.push(SplitRow {
                        row: row as i32,
                        first_partial: partials as i32,
                        splits: row_partials as i32,
                    });
                    shared_partials[row] = (partials + work.splits) as i32;
                    partials += row_partials;
                }
            }
        }

        for (index, group) in partition.groups.iter().enumerate() {
            let members: Vec<[i32; 2]> = group
                .rows(batch)
                .map(|row| [row as i32, shared_partials[row]])
                .collect();
            let template = Tile {
                page_table: page_tables[group.sequences[0]],
                position_offset: (group.pages * PAGE_TOKENS - 1) as i32,
                members: stage(&members),
                ..Tile::default()
            };
            let work = partition.group_work(index);
            plan.add_tiles(template, 0, work, heads, resources.passes);
        }
        plan
    }

    /// Cuts some work into tiles, which take their other fields from `template`.
    fn add_tiles(
        &mut self,
        template: Tile,
        first_row: usize,
        work: Work,
        heads: Heads,
        passes: [Pass; 2],
    ) {
        let tile_queries = passes[work.pass].kernel.queries;
        let queries = first_row * heads.group()..(first_row + work.rows) * heads.group();
        // Later queries see more pages, so they start first.
        for first in queries.clone().step_by(tile_queries).rev() {
            for split in 0..work.splits {
                self.tiles[work.pass].push(Tile {
                    first_query: first as i32,
                    queries: tile_queries.min(queries.end - first) as i32,
                    split: split as i32,
                    splits: work.splits as i32,
                    ..template
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use reflexd_compute::{Batch, Heads, PAGE_TOKENS};

    use super::{Pass, Plan, Resources};
    use crate::attention::kernels::KERNELS;

    const LLAMA_8B: Heads = Heads {
        query: 32,
        kv: 8,
        size: 128,
        window: None,
    };

    /// The blocks of decode and of prefill on an H100, which holds 792 and 264, for spans of
    /// (position, tokens).
    fn blocks(spans: &[(usize, usize)]) -> [usize; 2] {
        plan(spans, 0, usize::MAX)
            .tiles
            .map(|tiles| tiles.len() * 8)
    }

    fn plan(spans: &[(usize, usize)], shared_pages: u32, partials: usize) -> Plan {
        let mut batch = Batch::default();
        for (index, &(start, len)) in (0..).zip(spans) {
            let pages = (0..shared_pages).chain((index + 1) * 10_000..);
            let count = (start + len).div_ceil(PAGE_TOKENS);
            batch.push(start..start + len, pages.take(count));
        }
        let [decode, prefill] = KERNELS[1];
        let pass = |kernel, blocks: usize| Pass {
            kernel,
            resident_tiles: blocks / LLAMA_8B.kv,
        };
        let resources = Resources {
            passes: [pass(decode, 792), pass(prefill, 264)],
            partials,
        };
        Plan::new(&batch, &vec![0; spans.len()], LLAMA_8B, resources, |_| 0)
    }

    #[test]
    fn a_shared_prefix_is_read_once_if_there_is_room_for_the_results() {
        for (partials, own_first_page, shared_tiles) in [(4000, 1000, 32), (100, 0, 0)] {
            let [own, shared] = plan(&[(32_100, 1); 32], 1000, partials).tiles;
            assert!(own.len() >= 32, "each sequence has a tile of its own");
            assert!(own.iter().all(|tile| tile.first_page == own_first_page));

            // Each shared tile has all queries, and its own share of the pages.
            assert_eq!(shared.len(), shared_tiles);
            for (split, tile) in (0..).zip(&shared) {
                assert_eq!(tile.queries, 128);
                assert_eq!(tile.split, split);
            }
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
