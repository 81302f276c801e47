//! Blocks of weights that are kept as floats.

use std::array::from_fn;
use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use reflexd_quant::{GROUP_WEIGHTS, Part, to_finite_f16};

use super::{Block, Inputs, Multiplicand};
use crate::cpu::simd::{LANES, PANEL, Panels};

/// A type of float that weights can be kept in.
pub(in crate::cpu) trait Float: Pod + Send + Sync {
    fn narrow(value: f32) -> Self;

    fn widen(self) -> f32;

    /// Where in a column `load` expects this row.
    fn slot(row: usize) -> usize {
        row
    }

    fn load<P: Panels>(simd: P, column: &[Self; PANEL]) -> P::Floats;
}

impl Float for f32 {
    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<P: Panels>(simd: P, column: &[f32; PANEL]) -> P::Floats {
        simd.load(column)
    }
}

impl Float for f16 {
    fn narrow(value: f32) -> Self {
        to_finite_f16(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn load<P: Panels>(simd: P, column: &[f16; PANEL]) -> P::Floats {
        simd.load_f16(column)
    }
}

impl Float for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn slot(row: usize) -> usize {
        2 * (row % LANES) + row / LANES
    }

    #[inline(always)]
    fn load<P: Panels>(simd: P, column: &[bf16; PANEL]) -> P::Floats {
        simd.load_bf16(column)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct FloatBlock<F>([[F; PANEL]; GROUP_WEIGHTS]);

impl<F: Float> Multiplicand for FloatBlock<F> {
    const GROUPS: usize = 1;
    const IS_QUANTIZED: bool = false;

    type Input = [f32; GROUP_WEIGHTS];

    fn inputs<'a>(inputs: Inputs<'a>) -> &'a [Self::Input] {
        inputs.floats
    }

    #[inline(always)]
    fn accumulate<P: Panels, const T: usize>(
        &self,
        simd: P,
        inputs: [&[[f32; GROUP_WEIGHTS]]; T],
        sums: &mut [P::Floats; T],
        before: impl Fn(usize),
    ) {
        before(0);
        for (index, column) in self.0.iter().enumerate() {
            let weights = F::load(simd, column);
            for (sum, input) in sums.iter_mut().zip(inputs) {
                *sum = simd.mul_add(weights, simd.splat(input[0][index]), *sum);
            }
        }
    }
}

impl<F: Float> Block for FloatBlock<F> {
    type Wide = Self;

    fn pack(part: Part<'_>, rows: Range<usize>, panel: &mut [Self]) -> io::Result<()> {
        let values = part.floats(rows)?;
        for (index, block) in panel.iter_mut().enumerate() {
            for (row, values) in values.chunks(part.source.columns()).enumerate() {
                for (column, &value) in block.0.iter_mut().zip(&values[index * GROUP_WEIGHTS..]) {
                    column[F::slot(row)] = F::narrow(value);
                }
            }
        }
        Ok(())
    }

    fn unpack(&self, row: usize, _group: usize) -> [f32; GROUP_WEIGHTS] {
        from_fn(|column| self.0[column][F::slot(row)].widen())
    }

    fn widen<P: Panels>(&self, _simd: P, out: &mut Self) {
        *out = *self;
    }
}
