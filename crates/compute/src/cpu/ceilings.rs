//! Measures the most that this CPU's threads can read and multiply, with the instructions that the
//! kernels use.

use std::hint::black_box;
use std::time::Instant;

use super::Cpu;
use super::simd::{PANEL, PanelKernel, Panels};
use crate::ceilings::Ceilings;
use crate::error::ComputeError;

/// This is more than any cache holds, so the reads come from memory.
const READ_BYTES: usize = 512 << 20;
const READ_CHUNK_BYTES: usize = 4 << 20;
const PREFETCH_PANELS: usize = 64;

/// This many independent sums hide the latency of each instruction, and still fit in the registers.
const TILE_ROWS: usize = 6;
const STEPS: usize = 256;
const ROUNDS: usize = 200;
const TASKS_PER_THREAD: usize = 32;

/// Only the best try counts, since anything else on the machine can only slow a try down.
const TRIES: usize = 7;

struct Read<'a>(&'a [f32]);

impl PanelKernel for Read<'_> {
    const MULTIPLIES_INTEGERS: bool = false;

    #[inline(always)]
    fn run<P: Panels>(self, simd: P) {
        // One stream alone does not keep the memory busy.
        let panels = self.0.as_chunks::<PANEL>().0;
        let (first, second) = panels.split_at(panels.len() / 2);
        let mut sums = [simd.splat(0.0); 2];
        for (a, b) in first.iter().zip(second) {
            for (sum, panel) in sums.iter_mut().zip([a, b]) {
                simd.prefetch(std::ptr::from_ref(panel).wrapping_add(PREFETCH_PANELS));
                *sum = simd.add(*sum, simd.load(panel));
            }
        }
        black_box(sums);
    }
}

#[derive(Clone, Copy)]
enum Arithmetic {
    Floats,
    Integers,
}

struct Multiply<const PANELS: usize>(Arithmetic);

impl<const PANELS: usize> PanelKernel for Multiply<PANELS> {
    #[inline(always)]
    fn run<P: Panels>(self, simd: P) {
        match self.0 {
            Arithmetic::Floats => multiply_floats::<P, PANELS>(simd),
            Arithmetic::Integers => multiply_integers::<P, PANELS>(simd),
        }
    }
}

#[inline(always)]
fn multiply_floats<P: Panels, const PANELS: usize>(simd: P) {
    let weights = black_box([simd.splat(0.5); PANELS]);
    let inputs = black_box([[0.25; TILE_ROWS]; STEPS]);
    let mut sums = [[simd.splat(0.0); PANELS]; TILE_ROWS];
    for _ in 0..ROUNDS {
        for step in black_box(&inputs) {
            for row in 0..TILE_ROWS {
                let input = simd.splat(step[row]);
                for panel in 0..PANELS {
                    sums[row][panel] = simd.mul_add(weights[panel], input, sums[row][panel]);
                }
            }
        }
    }
    black_box(sums);
}

#[inline(always)]
fn multiply_integers<P: Panels, const PANELS: usize>(simd: P) {
    let weights = black_box([simd.load_bytes(&[1; _]); PANELS]);
    let inputs = black_box([[[1, -1]; TILE_ROWS]; STEPS]);
    let mut sums = [[simd.zero_ints(); PANELS]; TILE_ROWS];
    for _ in 0..ROUNDS {
        for step in black_box(&inputs) {
            for row in 0..TILE_ROWS {
                for panel in 0..PANELS {
                    sums[row][panel] = simd.dot_pairs(weights[panel], &step[row], sums[row][panel]);
                }
            }
        }
    }
    black_box(sums);
}

/// The highest `amount` per second at which `work` ran.
fn best_rate(amount: usize, mut work: impl FnMut()) -> f64 {
    let mut best = 0.0_f64;
    for _ in 0..TRIES {
        let start = Instant::now();
        work();
        best = best.max(amount as f64 / start.elapsed().as_secs_f64());
    }
    best
}

impl Cpu {
    pub fn measure_ceilings(mut self) -> Result<Ceilings, ComputeError> {
        Ok(Ceilings {
            bytes_per_s: self.measure_reading()?,
            float_products_per_s: self.measure_multiplying(Arithmetic::Floats),
            quantized_products_per_s: self.measure_multiplying(Arithmetic::Integers),
        })
    }

    fn measure_reading(&mut self) -> Result<f64, ComputeError> {
        let isa = self.isa;
        let chunk = READ_CHUNK_BYTES / size_of::<f32>();
        let mut memory = self.arena.allocate::<f32>(READ_BYTES / size_of::<f32>())?;
        // The system maps all pages that were never written to one page of zeros, which would stay
        // in the cache.
        self.workers
            .for_chunks(&mut memory, chunk, |_, values| values.fill(1.0));

        Ok(best_rate(READ_BYTES, || {
            self.workers.for_chunks(&mut memory, chunk, |_, values| {
                isa.run_on_panels(Read(values))
            });
        }))
    }

    fn measure_multiplying(&mut self, arithmetic: Arithmetic) -> f64 {
        let isa = self.isa;
        let tasks = TASKS_PER_THREAD * self.workers.threads();
        let panels = if isa.is_wide() { 2 } else { 1 };
        let columns = match arithmetic {
            Arithmetic::Floats => 1,
            Arithmetic::Integers => 2,
        };
        let products = tasks * ROUNDS * STEPS * TILE_ROWS * PANEL * panels * columns;

        let multiply = |_, _| {
            if !isa.run_wide(Multiply::<2>(arithmetic)) {
                isa.run_on_panels(Multiply::<1>(arithmetic));
            }
        };
        best_rate(products, || self.workers.run(tasks, multiply))
    }
}
