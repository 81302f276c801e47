//! Measures the most that this CPU's threads can read and multiply, with the instructions that the kernels use.

use std::array::from_fn;
use std::hint::black_box;
use std::time::Instant;

use super::Cpu;
use super::simd::{PANEL, PanelKernel, Panels};
use crate::{Ceilings, ComputeError};

/// More than any cache holds.
const READ_BYTES: usize = 512 << 20;
const READ_CHUNK_BYTES: usize = 4 << 20;
const PREFETCH_PANELS: usize = 64;

/// Enough independent sums to hide the latency of each instruction, and few enough for the registers.
const TILE_ROWS: usize = 6;
const STEPS: usize = 256;
const ROUNDS: usize = 200;
const TASKS_A_THREAD: usize = 32;

/// The best counts, since anything else on the machine can only slow one down.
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

struct Multiply<const PANELS: usize> {
    integers: bool,
}

impl<const PANELS: usize> PanelKernel for Multiply<PANELS> {
    #[inline(always)]
    fn run<P: Panels>(self, simd: P) {
        if self.integers {
            let (weights, inputs) = black_box((
                [simd.load_bytes(&[1; _]); PANELS],
                [[[1, -1]; TILE_ROWS]; STEPS],
            ));
            let mut sums = [[simd.zero_ints(); PANELS]; TILE_ROWS];
            for _ in 0..ROUNDS {
                for step in black_box(&inputs) {
                    for row in 0..TILE_ROWS {
                        for panel in 0..PANELS {
                            sums[row][panel] =
                                simd.dot_pairs(weights[panel], &step[row], sums[row][panel]);
                        }
                    }
                }
            }
            black_box(sums);
        } else {
            let (weights, inputs) =
                black_box(([simd.splat(0.5); PANELS], [[0.25; TILE_ROWS]; STEPS]));
            let mut sums = [[simd.splat(0.0); PANELS]; TILE_ROWS];
            for _ in 0..ROUNDS {
                for step in black_box(&inputs) {
                    for row in 0..TILE_ROWS {
                        let input = simd.splat(step[row]);
                        for panel in 0..PANELS {
                            sums[row][panel] =
                                simd.mul_add(weights[panel], input, sums[row][panel]);
                        }
                    }
                }
            }
            black_box(sums);
        }
    }
}

fn best_rate(amount: usize, mut work: impl FnMut()) -> f64 {
    let rates: [f64; TRIES] = from_fn(|_| {
        let start = Instant::now();
        work();
        amount as f64 / start.elapsed().as_secs_f64()
    });
    rates.into_iter().fold(0.0, f64::max)
}

impl Cpu {
    pub fn measure_ceilings(mut self) -> Result<Ceilings, ComputeError> {
        let (isa, chunk) = (self.isa, READ_CHUNK_BYTES / size_of::<f32>());
        let mut memory = self.arena.allocate::<f32>(READ_BYTES / size_of::<f32>())?;
        // Pages that were never written are all the same page.
        self.workers
            .for_chunks(&mut memory, chunk, |_, values| values.fill(1.0));
        let bytes_per_s = best_rate(READ_BYTES, || {
            self.workers.for_chunks(&mut memory, chunk, |_, values| {
                isa.run_on_panels(Read(values))
            });
        });

        let tasks = TASKS_A_THREAD * self.workers.threads();
        let [float_products_per_s, quantized_products_per_s] = [false, true].map(|integers| {
            let at_once = PANEL * if isa.is_wide() { 2 } else { 1 } * if integers { 2 } else { 1 };
            let multiply = |_, _| {
                if !isa.run_wide(Multiply::<2> { integers }) {
                    isa.run_on_panels(Multiply::<1> { integers });
                }
            };
            best_rate(tasks * ROUNDS * STEPS * TILE_ROWS * at_once, || {
                self.workers.run(tasks, multiply)
            })
        });
        Ok(Ceilings {
            bytes_per_s,
            float_products_per_s,
            quantized_products_per_s,
        })
    }
}
