//! Adds an adapter's change to the outputs of a linear layer. Each number is added up in one order,
//! whatever the other rows and the threads.

use std::ops::Range;

use super::buffer::Buffer;
use super::disjoint::Disjoint;
use super::elementwise::{add_weighted, dot};
use super::simd::{InstructionSet, Kernel, Simd};
use super::workers::Workers;
use crate::adapter::LowRank;

/// The tasks are small, so that the threads can share even a single row.
const TASK_COEFFICIENTS: usize = 8;
const TASK_OUTPUTS: usize = 128;

/// Some rows of a product, and the change that they take.
pub(super) struct Adaptation<'a> {
    pub(super) change: &'a LowRank,
    pub(super) rows: Range<usize>,
    pub(super) x: &'a Buffer,
}

impl Adaptation<'_> {
    pub(super) fn add_to(&self, isa: InstructionSet, workers: &mut Workers, out: &mut Buffer) {
        let rank = self.change.rank;
        let width = out.width();
        assert_eq!(self.change.inputs(), self.x.width());
        assert_eq!(self.change.outputs(), width);

        let mut coefficients = vec![0.0; self.rows.len() * rank];
        workers.for_chunks(&mut coefficients, TASK_COEFFICIENTS, |task, own| {
            isa.run(Shrink {
                adaptation: self,
                first: task * TASK_COEFFICIENTS,
                coefficients: own,
            });
        });

        let stride = out.stride();
        let outputs = Disjoint::new(out.padded_mut(out.rows()));
        workers.run(width.div_ceil(TASK_OUTPUTS), |task, _| {
            let first = task * TASK_OUTPUTS;
            let count = TASK_OUTPUTS.min(width - first);
            for (row, coefficients) in self.rows.clone().zip(coefficients.chunks(rank)) {
                let start = row * stride + first;
                // SAFETY: each task has its own columns.
                let out = unsafe { outputs.slice(start..start + count) };
                isa.run(Expand {
                    change: self.change,
                    coefficients,
                    first,
                    out,
                });
            }
        });
    }
}

/// Some of the numbers of `x · downᵀ`, which lie row after row.
struct Shrink<'a> {
    adaptation: &'a Adaptation<'a>,
    first: usize,
    coefficients: &'a mut [f32],
}

impl Kernel for Shrink<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Adaptation { change, rows, x } = self.adaptation;
        for (index, coefficient) in (self.first..).zip(self.coefficients) {
            let inputs = x.row(rows.start + index / change.rank);
            let down = &change.down[index % change.rank * inputs.len()..];
            *coefficient = dot(simd, inputs, &down[..inputs.len()]);
        }
    }
}

/// Adds `coefficients · up` to the outputs of one row from `first` on.
struct Expand<'a> {
    change: &'a LowRank,
    coefficients: &'a [f32],
    first: usize,
    out: &'a mut [f32],
}

impl Kernel for Expand<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _simd: S) {
        let up_rows = self.change.up.chunks(self.change.outputs());
        for (up, &coefficient) in up_rows.zip(self.coefficients) {
            add_weighted(self.out, &up[self.first..], coefficient);
        }
    }
}
