//! Weight matrices on the device: looking up their rows, and multiplying by them.

mod pack;
mod upload;

use reflexd_compute::{ComputeError, PART_ROWS, Part, Precision, WeightFormat};

pub(crate) use self::pack::stored_format;
use self::pack::{BAND_ROWS, TILE_COLUMNS, band_bytes};
use crate::buffer::{Buffer, number_bytes, stride};
use crate::cublas::Gemm;
use crate::driver::{Address, DeviceMemory};
use crate::experts::{LARGE_TILE, Routes, SMALL_TILE};
use crate::module::Rows;
use crate::pinned::Pinned;
use crate::queue::{Argument, Queue, arguments};

/// The number of outputs that a block of the widest fused product takes. Rows are padded with zeros
/// to a multiple of this.
const BLOCK_ROWS: usize = PART_ROWS;

/// With more tokens, it pays to expand quantized weights and let cuBLAS multiply. Such a step moves
/// more bytes than it would with bf16 weights.
const MAX_FUSED_TOKENS: usize = 64;

/// This is within the limit on a grid's second dimension.
const MAX_EXPANDED_ROWS: usize = 1 << 15;

const NULL: Address = 0;

/// A matrix of weights. Its parts follow one another in one allocation.
pub struct Matrix(Vec<StoredPart>);

struct StoredPart {
    address: Address,
    rows: usize,
    columns: usize,
    format: WeightFormat,
}

/// The names of one format's kernels in `kernels/quantized.cu`.
struct Kernels {
    expand: &'static str,
    multiply_small_tile: &'static str,
    multiply_large_tile: &'static str,
}

/// Which rows of the input a fused product takes, and for which experts.
struct Routing {
    /// The number of rows that a block takes, which selects the kernel.
    tile: usize,
    /// The number of tokens, or of places in `members`.
    rows: usize,
    members: Address,
    experts: Address,
    /// This many routes come from one row of the input.
    fan_out: usize,
}

impl Routing {
    fn dense(tokens: usize) -> Self {
        Self {
            tile: if tokens > SMALL_TILE {
                LARGE_TILE
            } else {
                SMALL_TILE
            },
            rows: tokens,
            members: NULL,
            experts: NULL,
            fan_out: 1,
        }
    }
}

fn bands(rows: usize) -> usize {
    rows.next_multiple_of(BLOCK_ROWS) / BAND_ROWS
}

impl Matrix {
    pub(crate) fn bytes(part: &Part<'_>) -> usize {
        bands(part.source.rows()) * band_bytes(stored_format(part.format), part.source.columns())
    }

    /// The least that the pinned buffer must hold for a matrix of this width, and the scratch
    /// memory if it is quantized.
    pub(crate) fn working_bytes(columns: usize) -> usize {
        BLOCK_ROWS * stride(columns) * number_bytes(Precision::Half)
    }

    /// Sends the parts to `address`, by way of `pinned`.
    pub(crate) fn upload(
        parts: &[Part<'_>],
        pinned: &mut Pinned,
        address: Address,
    ) -> Result<Self, ComputeError> {
        upload::send(parts, pinned, address)?;

        let mut stored = Vec::new();
        let mut next = address;
        for part in parts {
            stored.push(StoredPart {
                address: next,
                rows: part.source.rows(),
                columns: part.source.columns(),
                format: stored_format(part.format),
            });
            next += Self::bytes(part) as Address;
        }
        Ok(Self(stored))
    }

    /// Copies rows of the first part to `out`. `indices` holds `count` row numbers.
    pub(crate) fn look_up(
        &self,
        queue: &mut Queue,
        indices: Argument,
        count: usize,
        out: &mut Buffer,
    ) {
        let table = &self.0[0];
        let to = out.reshape(count, table.columns);
        if table.format.is_quantized() {
            table.expand(queue, table.address, indices, count, to);
        } else {
            let arguments = arguments![table.as_bf16_at(table.address), indices, to, table.columns];
            queue.launch_rows("gather_rows", out.chunks(), count, arguments);
        }
    }

    pub(crate) fn multiply(
        &self,
        queue: &mut Queue,
        scratch: &DeviceMemory,
        x: &Buffer,
        out: &mut Buffer,
    ) {
        assert!(x.width == self.0[0].columns && x.precision == Precision::Half);
        let outputs = self.0.iter().map(|part| part.rows).sum();
        let whole = out.reshape(x.rows, outputs);
        let from_column = |first: usize| Rows {
            address: whole.address + (first * number_bytes(out.precision)) as Address,
            ..whole
        };

        let mut first = 0;
        for part in &self.0 {
            assert!(first % BLOCK_ROWS == 0);
            part.multiply(queue, scratch, x, |column| from_column(first + column));
            first += part.rows;
        }
    }

    pub(crate) fn multiply_routed(
        &self,
        queue: &mut Queue,
        x: &Buffer,
        routes: &Routes,
        out: &mut Buffer,
    ) {
        let first = &self.0[0];
        for part in &self.0 {
            assert!(part.rows == first.rows && part.format == first.format);
        }
        assert!(x.width == first.columns && x.precision == Precision::Half);

        let routing = Routing {
            tile: routes.tile_routes(),
            rows: routes.tiles() * routes.tile_routes(),
            members: routes.members,
            experts: routes.experts,
            fan_out: routes.len() / x.rows,
        };
        let out = out.reshape(routes.len(), first.rows);
        first.multiply_fused(queue, x, routing, out);
    }
}

impl StoredPart {
    fn kernels(&self) -> Kernels {
        let [expand, multiply_small_tile, multiply_large_tile] = match self.format {
            WeightFormat::Q8_0 => ["expand_q8", "multiply_q8_by_8", "multiply_q8_by_32"],
            WeightFormat::Q4_0 => ["expand_q4", "multiply_q4_by_8", "multiply_q4_by_32"],
            WeightFormat::Q4K => ["expand_q4k", "multiply_q4k_by_8", "multiply_q4k_by_32"],
            WeightFormat::Q5K => ["expand_q5k", "multiply_q5k_by_8", "multiply_q5k_by_32"],
            WeightFormat::Q6K => ["expand_q6k", "multiply_q6k_by_8", "multiply_q6k_by_32"],
            _ => ["gather_rows", "multiply_bf16_by_8", "multiply_bf16_by_32"],
        };
        Kernels {
            expand,
            multiply_small_tile,
            multiply_large_tile,
        }
    }

    fn row_tiles(&self) -> usize {
        stride(self.columns) / TILE_COLUMNS
    }

    fn as_bf16_at(&self, address: Address) -> Rows {
        Rows {
            address,
            stride: stride(self.columns) as u32,
            is_full: 0,
        }
    }

    /// Dequantizes `count` rows: those that `indices` lists, or consecutive ones if it is null.
    fn expand(
        &self,
        queue: &mut Queue,
        first_band: Address,
        indices: Argument,
        count: usize,
        to: Rows,
    ) {
        let arguments = arguments![first_band, self.row_tiles(), indices, to];
        queue.launch_rows(
            self.kernels().expand,
            4 * self.row_tiles(),
            count,
            arguments,
        );
    }

    /// Multiplies with a kernel that dequantizes the weights as it reads them.
    fn multiply_fused(&self, queue: &mut Queue, x: &Buffer, routing: Routing, out: Rows) {
        let (kernel, block_bands) = match routing.tile {
            SMALL_TILE => (self.kernels().multiply_small_tile, 1),
            _ => (self.kernels().multiply_large_tile, 2),
        };
        let bands = bands(self.rows);
        let blocks = bands / block_bands * routing.rows.div_ceil(routing.tile);
        let arguments = arguments![
            self.address,
            self.row_tiles(),
            bands,
            x.view(),
            routing.rows,
            out,
            routing.members,
            routing.experts,
            routing.fan_out
        ];
        queue.launch(kernel, [blocks, 1], arguments);
    }

    /// `out(column)` gives the output from that column on.
    fn multiply(
        &self,
        queue: &mut Queue,
        scratch: &DeviceMemory,
        x: &Buffer,
        out: impl Fn(usize) -> Rows,
    ) {
        let tokens = x.rows;
        let outputs = self.rows.next_multiple_of(BLOCK_ROWS);
        let whole = Gemm {
            x: x.view(),
            tokens,
            weights: self.address,
            outputs,
            out: out(0),
        };
        if !self.format.is_quantized() {
            queue.multiply(whole);
            return;
        }
        if tokens <= MAX_FUSED_TOKENS {
            self.multiply_fused(queue, x, Routing::dense(tokens), whole.out);
            return;
        }

        // As many rows as the scratch memory holds are expanded at a time, for cuBLAS to multiply.
        let scratch_rows = scratch.bytes / Matrix::working_bytes(self.columns) * BLOCK_ROWS;
        let at_once = scratch_rows.min(MAX_EXPANDED_ROWS);
        let expanded = self.as_bf16_at(scratch.address);
        for first in (0..outputs).step_by(at_once) {
            let offset = first / BAND_ROWS * band_bytes(self.format, self.columns);
            let first_band = self.address + offset as Address;
            let count = at_once.min(outputs - first);
            self.expand(queue, first_band, NULL.into(), count, expanded);
            queue.multiply(Gemm {
                weights: scratch.address,
                outputs: count,
                out: out(first),
                ..whole
            });
        }
    }
}
