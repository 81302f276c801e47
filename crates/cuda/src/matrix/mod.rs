//! Weight matrices on the device: their upload, their rows and their products.

mod pack;

use std::num::NonZeroUsize;
use std::{io, thread};

use reflexd_compute::{ComputeError, PART_ROWS, Part, Precision, WeightFormat};

pub(crate) use self::pack::stored_format;
use self::pack::{BAND_ROWS, TILE_COLUMNS, band_bytes, pack_band};
use crate::buffer::{Buffer, number_bytes, stride};
use crate::cublas::Product;
use crate::driver::{Address, DeviceMemory, failure};
use crate::experts::{Routes, TILE_ROUTES};
use crate::module::Rows;
use crate::pinned::Pinned;
use crate::queue::{Argument, Queue, arguments};

/// The outputs that a block of the widest fused product takes. Rows are padded with zeros to a multiple of this.
const BLOCK_ROWS: usize = PART_ROWS;

/// With more tokens, it pays to expand quantized weights and let cuBLAS multiply.
const MAX_FUSED_TOKENS: usize = 64;

/// Within the limit on a grid's second dimension.
const MAX_EXPANDED_ROWS: usize = 1 << 15;

const NULL: Address = 0;

/// Its parts follow one another in one allocation.
pub struct Matrix(Vec<Stored>);

struct Stored {
    address: Address,
    rows: usize,
    columns: usize,
    format: WeightFormat,
}

fn bands(rows: usize) -> usize {
    rows.next_multiple_of(BLOCK_ROWS) / BAND_ROWS
}

impl Matrix {
    pub(crate) fn bytes(part: &Part<'_>) -> usize {
        bands(part.source.rows()) * band_bytes(stored_format(part.format), part.source.columns())
    }

    /// The least that the pinned buffer must hold for a matrix of this width, and the scratch memory if it is quantized.
    pub(crate) fn working_bytes(columns: usize) -> usize {
        BLOCK_ROWS * stride(columns) * number_bytes(Precision::Half)
    }

    /// Packs on all cores straight into `pinned`, and sends it whenever it is full.
    pub(crate) fn upload(
        parts: &[Part<'_>],
        pinned: &mut Pinned,
        address: Address,
    ) -> Result<Self, ComputeError> {
        let (mut stored, mut bands_left, mut end) = (Vec::new(), Vec::new(), address);
        for &part in parts {
            let (rows, columns, format) = (
                part.source.rows(),
                part.source.columns(),
                stored_format(part.format),
            );
            stored.push(Stored {
                address: end,
                rows,
                columns,
                format,
            });
            bands_left
                .extend((0..bands(rows)).map(|band| (part, band, band_bytes(format, columns))));
            end += Self::bytes(&part) as Address;
        }
        let (mut bands_left, mut to) = (bands_left.into_iter().peekable(), address);
        while bands_left.peek().is_some() {
            let (mut room, mut batch, mut bytes) =
                (pinned.bytes().map_err(failure)?, Vec::new(), 0);
            while let Some((part, band, len)) = bands_left.next_if(|&(.., len)| len <= room.len()) {
                let out;
                (out, room) = room.split_at_mut(len);
                batch.push((part, band, out));
                bytes += len;
            }
            pack_on_all_cores(&mut batch)?;
            pinned.start_upload(0..bytes, to).map_err(failure)?;
            to += bytes as Address;
        }
        Ok(Self(stored))
    }

    /// `indices` holds `count` row numbers.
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
        let whole = out.reshape(x.rows, self.0.iter().map(|part| part.rows).sum());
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
        assert!(
            self.0
                .iter()
                .all(|part| (part.rows, part.format) == (first.rows, first.format))
        );
        assert!(x.width == first.columns && x.precision == Precision::Half);
        let routing = arguments![routes.members, routes.experts, routes.len() / x.rows];
        let out = out.reshape(routes.len(), first.rows);
        first.multiply_fused(
            queue,
            x,
            [routes.tile_routes(), routes.tiles() * routes.tile_routes()],
            out,
            routing,
        );
    }
}

fn pack_on_all_cores(bands: &mut [(Part<'_>, usize, &mut [u8])]) -> Result<(), ComputeError> {
    let per_thread = bands
        .len()
        .div_ceil(thread::available_parallelism().map_or(1, NonZeroUsize::get));
    thread::scope(|scope| {
        let workers = bands.chunks_mut(per_thread).map(|share| {
            let pack = || {
                share
                    .iter_mut()
                    .try_for_each(|(part, band, out)| pack_band(*part, *band, out))
            };
            thread::Builder::new().spawn_scoped(scope, pack)
        });
        workers
            .collect::<io::Result<Vec<_>>>()
            .map_err(ComputeError::Thread)?
            .into_iter()
            .try_for_each(|worker| {
                worker
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    .map_err(ComputeError::Source)
            })
    })
}

impl Stored {
    /// For expansion, and for products with few and with more tokens.
    fn kernels(&self) -> [&'static str; 3] {
        match self.format {
            WeightFormat::Q8_0 => ["expand_q8", "multiply_q8_by_8", "multiply_q8_by_32"],
            WeightFormat::Q4_0 => ["expand_q4", "multiply_q4_by_8", "multiply_q4_by_32"],
            WeightFormat::Q4K => ["expand_q4k", "multiply_q4k_by_8", "multiply_q4k_by_32"],
            WeightFormat::Q5K => ["expand_q5k", "multiply_q5k_by_8", "multiply_q5k_by_32"],
            WeightFormat::Q6K => ["expand_q6k", "multiply_q6k_by_8", "multiply_q6k_by_32"],
            _ => ["gather_rows", "multiply_bf16_by_8", "multiply_bf16_by_32"],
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

    fn expand(
        &self,
        queue: &mut Queue,
        first_band: Address,
        indices: Argument,
        count: usize,
        to: Rows,
    ) {
        let arguments = arguments![first_band, self.row_tiles(), indices, to];
        queue.launch_rows(self.kernels()[0], 4 * self.row_tiles(), count, arguments);
    }

    fn multiply_fused(
        &self,
        queue: &mut Queue,
        x: &Buffer,
        [tile, tokens]: [usize; 2],
        out: Rows,
        routing: Vec<Argument>,
    ) {
        let (kernel, block_bands) = if tile == TILE_ROUTES[0] {
            (self.kernels()[1], 1)
        } else {
            (self.kernels()[2], 2)
        };
        let arguments = [
            arguments![
                self.address,
                self.row_tiles(),
                bands(self.rows),
                x.view(),
                tokens,
                out
            ],
            routing,
        ];
        queue.launch(
            kernel,
            [bands(self.rows) / block_bands * tokens.div_ceil(tile), 1],
            arguments.concat(),
        );
    }

    /// `out` gives the output from one of its columns on.
    fn multiply(
        &self,
        queue: &mut Queue,
        scratch: &DeviceMemory,
        x: &Buffer,
        out: impl Fn(usize) -> Rows,
    ) {
        let (tokens, outputs) = (x.rows, self.rows.next_multiple_of(BLOCK_ROWS));
        let whole = Product {
            x: x.view(),
            tokens,
            weights: self.address,
            outputs,
            out: out(0),
        };
        if !self.format.is_quantized() {
            queue.multiply(whole);
        } else if tokens <= MAX_FUSED_TOKENS {
            let tile = TILE_ROUTES[usize::from(tokens > TILE_ROUTES[0])];
            self.multiply_fused(
                queue,
                x,
                [tile, tokens],
                whole.out,
                arguments![NULL, NULL, 1_usize],
            );
        } else {
            let at_once = (scratch.bytes / Matrix::working_bytes(self.columns) * BLOCK_ROWS)
                .min(MAX_EXPANDED_ROWS);
            for first in (0..outputs).step_by(at_once) {
                let first_band = self.address
                    + (first / BAND_ROWS * band_bytes(self.format, self.columns)) as Address;
                let count = at_once.min(outputs - first);
                self.expand(
                    queue,
                    first_band,
                    NULL.into(),
                    count,
                    self.as_bf16_at(scratch.address),
                );
                queue.multiply(Product {
                    weights: scratch.address,
                    outputs: count,
                    out: out(first),
                    ..whole
                });
            }
        }
    }
}
