//! Shares a product of activations and packed weights out among the threads.

use std::ops::Range;

use bytemuck::Zeroable;

use super::blocks::{Inputs, IntegerInput, LONG_BLOCK_GROUPS};
use super::buffer::Buffer;
use super::matrix::Matrix;
use super::simd::{InstructionSet, Kernel, PANEL, Simd};
use super::tiles::{Operands, Strip, TILE_TOKENS};
use super::workers::{Disjoint, Workers};
use crate::BLOCK;
use crate::routes::Routes;

/// A task's weights should stay in the L2 cache while every tile of tokens passes over them.
const TASK_BYTES: usize = 128 << 10;

/// More tasks than threads, so that a thread that is held up does not hold up the rest.
const TASKS_PER_THREAD: usize = 2;

const QUANTIZE_TASK_BLOCKS: usize = 512;

/// One part of the weights, and the rows of the output that it is for.
struct Job {
    part: usize,
    /// A range of `Products::rows`.
    rows: Range<usize>,
    first_column: usize,
}

/// The memory that products reuse from step to step.
#[derive(Default)]
pub(super) struct Products {
    integers: Vec<IntegerInput>,
    rows: Vec<u32>,
    jobs: Vec<Job>,
    /// A job, and some of its panels.
    tasks: Vec<(usize, Range<usize>)>,
}

/// `out = x · weightsᵀ + bias`.
pub(super) struct Product<'a> {
    pub(super) x: &'a Buffer,
    pub(super) weights: &'a Matrix,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) out: &'a mut Buffer,
}

impl Products {
    pub(super) fn dense(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        product: Product<'_>,
    ) {
        self.rows.splice(.., 0..product.x.rows() as u32);
        self.jobs.clear();
        let mut first_column = 0;
        for (index, part) in product.weights.parts.iter().enumerate() {
            self.jobs.push(Job {
                part: index,
                rows: 0..self.rows.len(),
                first_column,
            });
            first_column += part.rows;
        }
        assert_eq!(first_column, product.out.width());
        self.run(isa, workers, product);
    }

    /// An expert's tokens are multiplied together, and one without any is not read.
    pub(super) fn routed(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        routes: &Routes,
        product: Product<'_>,
    ) {
        let expert = |&row: &u32| routes.all[row as usize].expert;
        self.rows.splice(.., 0..routes.all.len() as u32);
        self.rows.sort_unstable_by_key(expert);
        self.jobs.clear();
        for rows in self.rows.chunk_by(|a, b| expert(a) == expert(b)) {
            let (part, first) = (
                expert(&rows[0]),
                self.jobs.last().map_or(0, |job| job.rows.end),
            );
            assert_eq!(product.weights.parts[part].rows, product.out.width());
            self.jobs.push(Job {
                part,
                rows: first..first + rows.len(),
                first_column: 0,
            });
        }
        self.run(isa, workers, product);
    }

    fn run(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        Product {
            x,
            weights,
            bias,
            out,
        }: Product<'_>,
    ) {
        assert_eq!(x.width(), weights.columns);
        let floats = x.padded().as_chunks().0;
        if let Some(groups) = weights
            .parts
            .iter()
            .filter_map(|part| part.panels.integer_groups())
            .max()
        {
            self.integers.resize(
                self.integers.len().max(floats.len()),
                IntegerInput::zeroed(),
            );
            workers.for_chunks(
                &mut self.integers[..floats.len()],
                QUANTIZE_TASK_BLOCKS,
                |task, out| {
                    isa.run(Quantize {
                        values: &floats[task * QUANTIZE_TASK_BLOCKS..],
                        out,
                        is_long: groups > 1,
                    });
                },
            );
        }
        self.plan_tasks(weights, workers.threads());
        let operands = Operands {
            inputs: Inputs {
                floats,
                integers: &self.integers,
            },
            groups: x.stride() / BLOCK,
            fan_out: self.rows.len() / x.rows().max(1),
            bias,
            out_stride: out.stride(),
            out: Disjoint::new(out.padded_mut(self.rows.len())),
        };
        workers.run(self.tasks.len(), |task, _| {
            let (job, panels) = self.tasks[task].clone();
            let Job {
                part,
                ref rows,
                first_column,
            } = self.jobs[job];
            let (part, rows) = (&weights.parts[part], &self.rows[rows.clone()]);
            let columns = first_column..first_column + part.rows;
            part.panels.multiply(
                isa,
                &Strip {
                    operands: &operands,
                    rows,
                    panels,
                    columns,
                },
            );
        });
    }

    fn plan_tasks(&mut self, weights: &Matrix, threads: usize) {
        let bytes = |job: &Job| weights.parts[job.part].panels.bytes();
        let all_bytes: usize = self.jobs.iter().map(bytes).sum();
        self.tasks.clear();
        for (index, job) in self.jobs.iter().enumerate() {
            let mut tasks = (TASKS_PER_THREAD * threads * bytes(job) + all_bytes / 2) / all_bytes;
            if job.rows.len() > TILE_TOKENS {
                tasks = tasks
                    .max(bytes(job) / TASK_BYTES)
                    .next_multiple_of(threads.div_ceil(self.jobs.len()));
            }
            let panels = weights.parts[job.part].rows.div_ceil(PANEL);
            let tasks = tasks.clamp(1, panels);
            self.tasks.extend(
                (0..tasks).map(|task| (index, task * panels / tasks..(task + 1) * panels / tasks)),
            );
        }
    }
}

struct Quantize<'a> {
    values: &'a [[f32; BLOCK]],
    out: &'a mut [IntegerInput],
    is_long: bool,
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _simd: S) {
        if self.is_long {
            self.in_blocks::<LONG_BLOCK_GROUPS>()
        } else {
            self.in_blocks::<1>()
        }
    }
}

impl Quantize<'_> {
    #[inline(always)]
    fn in_blocks<const GROUPS: usize>(self) {
        for (out, values) in self
            .out
            .as_chunks_mut::<GROUPS>()
            .0
            .iter_mut()
            .zip(self.values.as_chunks::<GROUPS>().0)
        {
            IntegerInput::quantize(out, values);
        }
    }
}
