//! The operations that depend on where each row sits: rotation, writing pages and attention.

mod families;
mod plan;
mod pool;

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{Batch, HeadNorms, Heads, Norm, Precision, Rotation, Values};

use self::families::MAX_STREAM_ROWS;
use self::plan::{Plan, SplitRow, Tile};
pub(crate) use self::pool::{KvPool, page_bytes};
use self::pool::{Stack, head_chunks};
use crate::buffer::Buffer;
use crate::driver::Address;
use crate::module::Rows;
use crate::queue::{Argument, MAX_GRAPH_ROWS, Queue, arguments, padded_rows};
use crate::recurrence::StagedRuns;

/// As in `kernels/kv_layout.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    position: i32,
    page: i32,
}

/// Staged records, and their number.
type Records = (Argument, usize);

#[derive(Clone, Copy)]
struct StagedPlan {
    heads: Heads,
    tiles: [Records; 2],
    split_rows: Records,
}

/// A step's batch on the device. Each part of it is staged once, however many layers use it.
pub(crate) struct StagedBatch {
    rows: usize,
    /// For the layers that see the whole context, and for those with a window.
    pages: [Option<StagedPages>; 2],
    /// Its pages say only which rows are padding.
    slots: Argument,
    runs: Option<StagedRuns>,
    plans: Vec<StagedPlan>,
}

pub(crate) struct StagedPages {
    rows: usize,
    slots: Argument,
    tables: Vec<i32>,
}

fn stage_slots(queue: &mut Queue, batch: &Batch, page: impl Fn(usize) -> u32) -> Argument {
    let slot = |row| Slot {
        position: batch.position(row) as i32,
        page: page(row) as i32,
    };
    let slots: Vec<Slot> = (0..batch.rows()).map(slot).collect();
    queue.staging.records(
        &slots,
        padded_rows(slots.len()),
        Slot {
            position: 0,
            page: -1,
        },
    )
}

impl StagedPages {
    pub(crate) fn rotate_and_store(
        &self,
        queue: &mut Queue,
        qkv: &Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Buffer>,
        rotations: &Buffer,
        (pool, layer): (&KvPool, usize),
    ) {
        let (stack, pages) = pool.layers[layer];
        let heads = pool.stacks[stack].heads;
        assert_eq!(
            (qkv.rows, qkv.width, rotations.width),
            (self.rows, values.row_width(heads), heads.size)
        );
        let (memory, kv_heads) = match values {
            Values::Projected => (Rows::default(), heads.kv),
            Values::Remembered(memory) => (memory.view(), heads.kv),
            Values::Shared => (Rows::default(), 0),
        };
        let mut arguments = arguments![qkv.view(), memory, rotations.view(), self.slots];
        for norm in [&norms.query, &norms.key, &norms.value] {
            let (gain, epsilon) = norm
                .as_ref()
                .map(|Norm { gain, epsilon }| (gain.view(), *epsilon))
                .unwrap_or_default();
            arguments.extend(arguments![gain, epsilon]);
        }
        arguments.extend(arguments![
            pages,
            heads.query,
            kv_heads,
            heads.size,
            head_chunks(heads),
            pool.is_8_bit()
        ]);
        let threads = (heads.query + 2 * kv_heads) * head_chunks(heads) / 2;
        queue.launch_rows("rotate_and_store", threads, self.rows, arguments);
    }
}

impl StagedBatch {
    pub(crate) fn new(queue: &mut Queue, batch: &Batch) -> Self {
        let rows = padded_rows(batch.rows());
        if rows > MAX_GRAPH_ROWS {
            queue.will_not_recur();
        }
        Self {
            rows,
            pages: [None, None],
            slots: stage_slots(queue, batch, |_| 0),
            runs: None,
            plans: Vec::new(),
        }
    }

    pub(crate) fn slots(&self) -> Argument {
        self.slots
    }

    pub(crate) fn runs(&mut self, queue: &mut Queue, batch: &Batch) -> StagedRuns {
        *self
            .runs
            .get_or_insert_with(|| StagedRuns::new(queue, batch))
    }

    pub(crate) fn pages(&mut self, queue: &mut Queue, batch: &Batch, heads: Heads) -> &StagedPages {
        self.pages[usize::from(heads.window.is_some())].get_or_insert_with(|| StagedPages {
            rows: self.rows,
            slots: stage_slots(queue, batch, |row| batch.page(row, heads)),
            tables: batch
                .sequences()
                .iter()
                .map(|each| queue.staging.table(batch.page_table(each, heads)))
                .collect(),
        })
    }

    pub(crate) fn rotations(
        &self,
        queue: &mut Queue,
        rotation: &Rotation<Buffer>,
        out: &mut Buffer,
    ) {
        let (pairs, frequencies) = (rotation.frequencies.width, rotation.frequencies.address);
        let arguments = arguments![
            self.slots,
            frequencies,
            rotation.magnitude,
            pairs,
            out.reshape(self.rows, 2 * pairs)
        ];
        queue.launch("rotations", [self.rows, 1], arguments);
    }

    pub(crate) fn attend(
        &mut self,
        queue: &mut Queue,
        batch: &Batch,
        qkv: &Buffer,
        (pool, layer): (&KvPool, usize),
        scratch: Address,
        out: &mut Buffer,
    ) {
        let (stack, pages) = pool.layers[layer];
        let stack = &pool.stacks[stack];
        let (heads, plan) = (stack.heads, self.plan(queue, batch, stack));
        assert!(
            qkv.rows == self.rows
                && qkv.width >= heads.query_width()
                && out.precision == Precision::Half
        );
        let out = out.reshape(self.rows, heads.query_width());
        for ((tiles, count), pass) in plan
            .tiles
            .into_iter()
            .zip(stack.means.passes)
            .filter(|((_, count), _)| *count > 0)
        {
            let mut arguments = arguments![
                qkv.view(),
                pages,
                tiles,
                Argument::Tables,
                heads.query,
                heads.kv,
                heads.size
            ];
            arguments.extend(arguments![
                heads.window.unwrap_or(usize::MAX),
                pool.is_8_bit(),
                out,
                scratch
            ]);
            queue.launch_with_shared_memory(
                pass.kernel.name,
                [heads.kv, count],
                pass.kernel.shared_bytes(),
                arguments,
            );
        }
        if let (rows, count @ 1..) = plan.split_rows {
            let arguments = arguments![scratch, rows, heads.size, head_chunks(heads), out];
            queue.launch("merge_attention", [heads.query, count], arguments);
        }
    }

    fn plan(&mut self, queue: &mut Queue, batch: &Batch, stack: &Stack) -> StagedPlan {
        let heads = stack.heads;
        if let Some(known) = self.plans.iter().find(|known| known.heads == heads) {
            return *known;
        }
        let tables = &self.pages(queue, batch, heads).tables;
        let plan = Plan::new(batch, tables, heads, stack.means, |members| {
            queue.staging.table(members)
        });
        let (mut counts, mut split_rows) =
            (plan.tiles.each_ref().map(Vec::len), plan.split_rows.len());
        if batch
            .sequences()
            .iter()
            .all(|sequence| sequence.rows.len() <= MAX_STREAM_ROWS)
        {
            // Grids that depend on little but the number of rows let one graph serve every context length.
            let [decode, prefill] = stack.means.passes;
            let unsplit = self.rows * heads.group().div_ceil(decode.kernel.queries) + self.rows / 2;
            counts = [
                unsplit + decode.resident_tiles,
                counts[1].next_multiple_of(2 * prefill.resident_tiles),
            ];
            split_rows = if split_rows > 0 { self.rows } else { 0 };
        } else {
            queue.will_not_recur();
        }
        let mut stage =
            |tiles: &[Tile], count| (queue.staging.records(tiles, count, Tile::default()), count);
        let tiles = [0, 1].map(|pass| stage(&plan.tiles[pass], counts[pass]));
        let split_rows = (
            queue
                .staging
                .records(&plan.split_rows, split_rows, SplitRow::default()),
            split_rows,
        );
        self.plans.push(StagedPlan {
            heads,
            tiles,
            split_rows,
        });
        StagedPlan {
            heads,
            tiles,
            split_rows,
        }
    }
}
