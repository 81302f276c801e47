//! LoRA adapters on the device, and the launches of `kernels/adapter.cu`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice};
use half::bf16;
use reflexd_compute::{AdaptedRows, ComputeError, LayerChanges, LowRank, Precision};

use crate::buffer::{Buffer, stride};
use crate::driver::{Address, DeviceMemory, Stream, failure};
use crate::padding::padded_rows;
use crate::pinned::Pinned;
use crate::ptx::Rows;
use crate::queue::{Argument, Queue, arguments};

/// These two mirror `kernels/adapter.cu`.
const TILE_TOKENS: usize = 16;
const SLICE: usize = 32;

/// With few tiles, up to this many blocks share the columns of each.
const MAX_SPLITS: usize = 8;

/// Graphs and staged inputs take memory as the server runs, and a lack of that would end it.
const SPARE_BYTES: usize = 128 << 20;

/// This mirrors `Change` in `kernels/adapter.cu`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Change {
    down: Address,
    up: Address,
    rank: u32,
    padding: u32,
}

/// This mirrors `AdaptedTile` in `kernels/adapter.cu`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    changes: Address,
    first_row: u32,
    rows: u32,
}

pub struct Adapter {
    /// This has a `Change` for each layer, and then their weights.
    memory: DeviceMemory,
    /// The padded rank of each layer's change.
    ranks: Vec<usize>,
}

fn padded_rank(change: &LowRank) -> usize {
    change.rank.next_multiple_of(SLICE)
}

/// The sizes of a change's two factors on the device.
fn factor_bytes(change: &LowRank) -> [usize; 2] {
    let bytes = |width| padded_rank(change) * stride(width) * size_of::<bf16>();
    [bytes(change.inputs()), bytes(change.outputs())]
}

/// Rounds and pads both factors, and gives `up` a row for each output.
fn pack(change: &LowRank) -> Vec<bf16> {
    let rank = padded_rank(change);
    let down_stride = stride(change.inputs());
    let mut packed = vec![bf16::ZERO; rank * (down_stride + stride(change.outputs()))];
    let (down, up) = packed.split_at_mut(rank * down_stride);
    for (index, row) in change.down.chunks(change.inputs()).enumerate() {
        for (input, &weight) in row.iter().enumerate() {
            down[index * down_stride + input] = bf16::from_f32(weight);
        }
    }
    for (index, row) in change.up.chunks(change.outputs()).enumerate() {
        for (output, &weight) in row.iter().enumerate() {
            up[output * rank + index] = bf16::from_f32(weight);
        }
    }
    packed
}

impl Adapter {
    pub(crate) fn load(stream: &Arc<Stream>, changes: &LayerChanges) -> Result<Self, ComputeError> {
        let table_bytes = (changes.len() * size_of::<Change>()).next_multiple_of(256);
        let weight_bytes: usize = changes.iter().flatten().flat_map(factor_bytes).sum();
        let bytes = table_bytes + weight_bytes;
        let free = stream.memory().map_err(failure)?.free;
        let free = free.saturating_sub(SPARE_BYTES);
        if bytes > free {
            return Err(ComputeError::OutOfDeviceMemory { bytes, free });
        }

        let memory = DeviceMemory::new(stream, bytes)?;
        let mut host = Pinned::new(stream, bytes)?;
        let image = host.bytes().map_err(failure)?;
        let mut table = vec![Change::default(); changes.len()];
        let mut offset = table_bytes;
        for (entry, change) in table.iter_mut().zip(changes) {
            let Some(change) = change else {
                continue;
            };
            let [down_bytes, up_bytes] = factor_bytes(change);
            image[offset..][..down_bytes + up_bytes].copy_from_slice(cast_slice(&pack(change)));
            entry.down = memory.address + offset as Address;
            entry.up = entry.down + down_bytes as Address;
            entry.rank = padded_rank(change) as u32;
            offset += down_bytes + up_bytes;
        }
        image[..size_of_val(&table[..])].copy_from_slice(cast_slice(&table));

        host.start_upload(0..bytes, memory.address)
            .and_then(|()| stream.wait())
            .map_err(failure)?;
        let ranks = table.iter().map(|entry| entry.rank as usize).collect();
        Ok(Self { memory, ranks })
    }
}

/// The rows of a batch that take adapters, as the kernels find them.
#[derive(Clone, Copy)]
pub(crate) struct StagedTiles {
    records: Argument,
    /// This is padded, so that steps with other mixes of adapters have the same commands.
    count: usize,
}

impl StagedTiles {
    pub(crate) fn new(queue: &mut Queue, adapted: &[AdaptedRows<'_, Adapter>]) -> Self {
        let mut tiles = Vec::new();
        for AdaptedRows { rows, adapter } in adapted {
            for first_row in rows.clone().step_by(TILE_TOKENS) {
                tiles.push(Tile {
                    changes: adapter.memory.address,
                    first_row: first_row as u32,
                    rows: TILE_TOKENS.min(rows.end - first_row) as u32,
                });
            }
        }
        let count = padded_rows(tiles.len());
        let records = queue.staging.records(&tiles, count, Tile::default());
        Self { records, count }
    }

    /// Does what `Backend::adapt` says.
    pub(crate) fn adapt(
        self,
        queue: &mut Queue,
        adapted: &[AdaptedRows<'_, Adapter>],
        layer: usize,
        x: &Buffer,
        out: &Buffer,
    ) {
        assert!(x.precision == Precision::Half && x.rows == out.rows);
        let ranks = adapted.iter().map(|rows| rows.adapter.ranks[layer]);
        let Some(rank @ 1..) = ranks.max() else {
            return;
        };
        let slices = rank / SLICE;
        let fitting = queue.scratch.bytes() / (x.rows * rank * size_of::<f32>());
        let wanted = queue.chip.multiprocessors / (slices * self.count);
        let splits = wanted.clamp(1, MAX_SPLITS).min(fitting);
        assert!(splits > 0, "the scratch memory holds the largest rank");
        let coefficients = Rows {
            address: queue.scratch.address(),
            stride: rank as u32,
            is_full: 1,
        };

        let tiles = self.records;
        let arguments = arguments![tiles, layer, x.view(), splits, coefficients];
        queue.launch("shrink_to_rank", [slices * splits, self.count], arguments);
        let arguments = arguments![tiles, layer, coefficients, splits, out.view(), out.width];
        // A warp has a thread for each of its outputs.
        let threads = out.width.next_multiple_of(SLICE);
        queue.launch_rows("expand_from_rank", threads, self.count, arguments);
    }
}
