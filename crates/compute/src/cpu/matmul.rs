//! Shares a product of activations and packed weights out among the threads.

use std::ops::Range;

use bytemuck::Zeroable;
use reflexd_quant::GROUP_WEIGHTS;

use super::blocks::{Inputs, IntegerInput, LONG_BLOCK_GROUPS};
use super::buffer::Buffer;
use super::disjoint::Disjoint;
use super::matrix::Matrix;
use super::simd::{InstructionSet, Kernel, PANEL, Simd};
use super::tiles::{Operands, Strip, TILE_TOKENS};
use super::workers::Workers;
use crate::routes::Routes;

/// A task's weights should stay in the L2 cache while every tile of tokens passes over them.
const TASK_BYTES: usize = 128 << 10;

/// There are more tasks than threads, so that a thread that is held up does not hold up the rest.
const TASKS_PER_THREAD: usize = 2;

const QUANTIZE_TASK_BLOCKS: usize = 512;

/// One part of the weights, and the rows of the output that it is for.
struct Job {
    part: usize,
    /// This is a range of `Products::rows`.
    rows: Range<usize>,
    first_column: usize,
}

/// Some panels of a job's weights, which one thread multiplies.
struct Task {
    job: usize,
    panels: Range<usize>,
}

/// The memory that products reuse from step to step.
#[derive(Default)]
pub(super) struct Products {
    integers: Vec<IntegerInput>,
    /// The rows of the output, in the order in which the jobs take them.
    rows: Vec<u32>,
    jobs: Vec<Job>,
    tasks: Vec<Task>,
}

/// `out = x · weightsᵀ + bias`.
pub(super) struct Product<'a> {
    pub(super) x: &'a Buffer,
    pub(super) weights: &'a Matrix,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) out: &'a mut Buffer,
}

impl Products {
    /// Multiplies every row by every part of the weights.
    pub(super) fn dense(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        product: Product<'_>,
    ) {
        self.rows.clear();
        self.rows.extend(0..product.x.rows() as u32);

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

    /// Multiplies each route's row by its expert. An expert's tokens are multiplied together, and
    /// an expert without any is not read.
    pub(super) fn routed(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        routes: &Routes,
        product: Product<'_>,
    ) {
        let expert = |&row: &u32| routes.all[row as usize].expert;
        self.rows.clear();
        self.rows.extend(0..routes.all.len() as u32);
        self.rows.sort_unstable_by_key(expert);

        self.jobs.clear();
        for rows in self.rows.chunk_by(|a, b| expert(a) == expert(b)) {
            let part = expert(&rows[0]);
            let first = self.jobs.last().map_or(0, |job| job.rows.end);
            assert_eq!(product.weights.parts[part].rows, product.out.width());
            self.jobs.push(Job {
                part,
                rows: first..first + rows.len(),
                first_column: 0,
            });
        }
        self.run(isa, workers, product);
    }

    fn run(&mut self, isa: InstructionSet, workers: &mut Workers, product: Product<'_>) {
        let Product {
            x,
            weights,
            bias,
            out,
        } = product;
        assert_eq!(x.width(), weights.columns);

        let floats = x.padded().as_chunks().0;
        let integer_groups = weights
            .parts
            .iter()
            .filter_map(|part| part.panels.integer_groups());
        if let Some(groups) = integer_groups.max() {
            self.quantize(isa, workers, floats, groups);
        }

        self.plan_tasks(weights, workers.threads());
        let operands = Operands {
            inputs: Inputs {
                floats,
                integers: &self.integers,
            },
            groups: x.stride() / GROUP_WEIGHTS,
            fan_out: self.rows.len() / x.rows().max(1),
            bias,
            out_stride: out.stride(),
            out: Disjoint::new(out.padded_mut(self.rows.len())),
        };
        workers.run(self.tasks.len(), |task, _| {
            let task = &self.tasks[task];
            let job = &self.jobs[task.job];
            let part = &weights.parts[job.part];
            let strip = Strip {
                operands: &operands,
                rows: &self.rows[job.rows.clone()],
                panels: task.panels.clone(),
                columns: job.first_column..job.first_column + part.rows,
            };
            part.panels.multiply(isa, &strip);
        });
    }

    /// Quantizes the activations into `self.integers`, with one scale for every `groups` groups.
    fn quantize(
        &mut self,
        isa: InstructionSet,
        workers: &mut Workers,
        floats: &[[f32; GROUP_WEIGHTS]],
        groups: usize,
    ) {
        if self.integers.len() < floats.len() {
            self.integers.resize(floats.len(), IntegerInput::zeroed());
        }
        let integers = &mut self.integers[..floats.len()];
        workers.for_chunks(integers, QUANTIZE_TASK_BLOCKS, |task, out| {
            isa.run(Quantize {
                values: &floats[task * QUANTIZE_TASK_BLOCKS..],
                out,
                is_long: groups > 1,
            });
        });
    }

    /// Cuts each job into tasks, in proportion to the bytes of its weights.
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
            for task in 0..tasks {
                self.tasks.push(Task {
                    job: index,
                    panels: task * panels / tasks..(task + 1) * panels / tasks,
                });
            }
        }
    }
}

struct Quantize<'a> {
    values: &'a [[f32; GROUP_WEIGHTS]],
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
        let outputs = self.out.as_chunks_mut::<GROUPS>().0;
        let blocks = self.values.as_chunks::<GROUPS>().0;
        for (out, values) in outputs.iter_mut().zip(blocks) {
            IntegerInput::quantize(out, values);
        }
    }
}
