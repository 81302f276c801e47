//! Weight matrices on the device: their upload, their rows and their products.

mod pack;

use std::num::NonZeroUsize;
use std::{io, thread};

use reflexd_compute::{ComputeError, MatrixSource, Precision, WeightFormat};

use self::pack::{BAND_ROWS, TILE_COLUMNS, band_bytes, pack_band};
use crate::buffer::{Buffer, number_bytes, stride};
use crate::cublas::Product;
use crate::driver::{Address, DeviceMemory, Pinned, failure};
use crate::module::Rows;
use crate::queue::{Argument, Queue, arguments};

/// The outputs that a block of the widest quantized product takes. Rows are padded with zeros to a multiple of this.
const BLOCK_ROWS: usize = 2 * BAND_ROWS;

/// With more tokens, it pays to expand quantized weights and let cuBLAS multiply.
const MAX_FUSED_TOKENS: usize = 64;

/// Within the limit on a grid's second dimension.
const MAX_EXPANDED_ROWS: usize = 1 << 15;

struct QuantizedKernels {
    expand: &'static str,
    multiply_by_8: &'static str,
    multiply_by_32: &'static str,
}

pub struct Matrix {
    address: Address,
    rows: usize,
    columns: usize,
    format: WeightFormat,
}

/// cuBLAS needs weights of the activations' type.
pub(crate) fn stored_format(format: WeightFormat) -> WeightFormat {
    match format {
        WeightFormat::F32 | WeightFormat::F16 | WeightFormat::Bf16 => WeightFormat::Bf16,
        WeightFormat::Q8_0 | WeightFormat::Q4_0 => format,
    }
}

fn bands(rows: usize) -> usize {
    rows.next_multiple_of(BLOCK_ROWS) / BAND_ROWS
}

impl Matrix {
    pub(crate) fn bytes(source: &dyn MatrixSource, format: WeightFormat) -> usize {
        bands(source.rows()) * band_bytes(stored_format(format), source.columns())
    }

    /// The least that the pinned buffer must hold for a matrix of this width, and the scratch memory if it is quantized.
    pub(crate) fn working_bytes(columns: usize) -> usize {
        BLOCK_ROWS * stride(columns) * number_bytes(Precision::Half)
    }

    /// Packs on all cores straight into `pinned`, and sends it whenever it is full.
    pub(crate) fn upload(
        source: &dyn MatrixSource,
        format: WeightFormat,
        pinned: &mut Pinned,
        address: Address,
    ) -> Result<Self, ComputeError> {
        let format = stored_format(format);
        let (bands, band_bytes) = (bands(source.rows()), band_bytes(format, source.columns()));
        let (at_once, cores) =
            (pinned.len() / band_bytes, thread::available_parallelism().map_or(1, NonZeroUsize::get));
        for first in (0..bands).step_by(at_once) {
            let count = at_once.min(bands - first);
            let per_thread = count.div_ceil(cores);
            let pack = |first: usize, out: &mut [u8]| -> io::Result<()> {
                (first..)
                    .zip(out.chunks_mut(band_bytes))
                    .try_for_each(|(band, out)| pack_band(source, format, band, out))
            };
            let shares = pinned.bytes().map_err(failure)?[..count * band_bytes].chunks_mut(per_thread * band_bytes);
            thread::scope(|scope| {
                let spawn = |(first, out)| thread::Builder::new().spawn_scoped(scope, move || pack(first, out));
                let workers: io::Result<Vec<_>> = (first..).step_by(per_thread).zip(shares).map(spawn).collect();
                workers.map_err(ComputeError::Thread)?.into_iter().try_for_each(|worker| {
                    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(ComputeError::Source)
                })
            })?;
            pinned.start_upload(0..count * band_bytes, address + (first * band_bytes) as Address).map_err(failure)?;
        }
        Ok(Self { address, rows: source.rows(), columns: source.columns(), format })
    }

    fn kernels(&self) -> Option<QuantizedKernels> {
        let [expand, multiply_by_8, multiply_by_32] = match self.format {
            WeightFormat::Q8_0 => ["expand_q8", "multiply_q8_by_8", "multiply_q8_by_32"],
            WeightFormat::Q4_0 => ["expand_q4", "multiply_q4_by_8", "multiply_q4_by_32"],
            _ => return None,
        };
        Some(QuantizedKernels { expand, multiply_by_8, multiply_by_32 })
    }

    fn row_tiles(&self) -> usize {
        stride(self.columns) / TILE_COLUMNS
    }

    fn as_bf16_at(&self, address: Address) -> Rows {
        Rows { address, stride: stride(self.columns) as u32, is_full: 0 }
    }

    /// `indices` holds `count` row numbers.
    pub(crate) fn look_up(&self, queue: &mut Queue, indices: Argument, count: usize, out: &mut Buffer) {
        let to = out.reshape(count, self.columns);
        match self.kernels() {
            None => {
                let arguments = arguments![self.as_bf16_at(self.address), indices, to, self.columns];
                queue.launch_rows("gather_rows", out.chunks(), count, arguments);
            }
            Some(kernels) => self.expand(queue, &kernels, self.address, indices, count, to),
        }
    }

    fn expand(
        &self,
        queue: &mut Queue,
        kernels: &QuantizedKernels,
        first_band: Address,
        indices: Argument,
        count: usize,
        to: Rows,
    ) {
        queue.launch_rows(
            kernels.expand,
            4 * self.row_tiles(),
            count,
            arguments![first_band, self.row_tiles(), indices, to],
        );
    }

    pub(crate) fn multiply(&self, queue: &mut Queue, scratch: &DeviceMemory, x: &Buffer, out: &mut Buffer) {
        assert!(x.width == self.columns && x.precision == Precision::Half);
        let (tokens, outputs) = (x.rows, self.rows.next_multiple_of(BLOCK_ROWS));
        let whole =
            Product { x: x.view(), tokens, weights: self.address, outputs, out: out.reshape(tokens, self.rows) };
        let Some(kernels) = self.kernels() else { return queue.multiply(whole) };
        let fused = arguments![self.address, self.row_tiles(), whole.x, tokens, whole.out];
        match tokens {
            ..=8 => queue.launch(kernels.multiply_by_8, [outputs / BAND_ROWS, 1], fused),
            9..=MAX_FUSED_TOKENS => {
                queue.launch(kernels.multiply_by_32, [outputs / BLOCK_ROWS * tokens.div_ceil(32), 1], fused);
            }
            _ => {
                let at_once = (scratch.bytes / Self::working_bytes(self.columns) * BLOCK_ROWS).min(MAX_EXPANDED_ROWS);
                for first in (0..outputs).step_by(at_once) {
                    let first_band =
                        self.address + (first / BAND_ROWS * band_bytes(self.format, self.columns)) as Address;
                    let (count, in_order) = (at_once.min(outputs - first), Address::default().into());
                    self.expand(queue, &kernels, first_band, in_order, count, self.as_bf16_at(scratch.address));
                    let address = out.address + (first * number_bytes(out.precision)) as Address;
                    let out = Rows { address, ..whole.out };
                    queue.multiply(Product { weights: scratch.address, outputs: count, out, ..whole });
                }
            }
        }
    }
}
