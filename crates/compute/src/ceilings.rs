//! The most that a device can do, for a benchmark to be held against.

use std::io;
use std::time::{Duration, Instant};

use crate::{Backend, ComputeError, MatrixSource, Precision, WeightFormat};

/// The side of a matrix that is far larger than a GPU's caches.
const FULL_SIDE: usize = 16384;
const LEAST_SIDE: usize = 128;
const REPEATS: usize = 8;

/// A device that takes this long has reached its speed.
const LONG_ENOUGH: Duration = Duration::from_millis(100);

/// A product is one multiplication and one addition.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    pub bytes_per_s: f64,
    pub float_products_per_s: f64,
    pub quantized_products_per_s: f64,
}

/// A GPU multiplies zeros faster.
struct Noise([usize; 2]);

impl MatrixSource for Noise {
    fn rows(&self) -> usize {
        self.0[0]
    }

    fn columns(&self) -> usize {
        self.0[1]
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        for (value, place) in out.iter_mut().zip(first_row * self.columns()..) {
            *value = f32::from(((place as u32).wrapping_mul(0x9e37_79b9) >> 24) as i8) / 128.0;
        }
        Ok(())
    }
}

fn time<B: Backend>(
    backend: &mut B,
    mut operate: impl FnMut(&mut B),
) -> Result<Duration, ComputeError> {
    let mut best = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        (0..REPEATS).for_each(|_| operate(backend));
        backend.finish()?;
        best = best.min(start.elapsed());
    }
    Ok(best)
}

impl Ceilings {
    /// From a pass over a large buffer and a large 16-bit product, which is also how a GPU multiplies quantized weights.
    pub fn of_operations(mut backend: impl Backend) -> Result<Self, ComputeError> {
        let mut side = LEAST_SIDE;
        loop {
            let rows = side / 8;
            let weights = backend.load_matrix(&Noise([side, side]), WeightFormat::Bf16)?;
            let mut input = backend.buffer(rows, side, Precision::Half)?;
            let mut output = backend.buffer(rows, side, Precision::Full)?;
            backend.embed(&weights, &(0..rows as u32).collect::<Vec<_>>(), &mut input);
            backend.finish()?;
            let multiplying = time(&mut backend, |backend| {
                backend.matmul(&input, &weights, None, &mut output)
            })?;
            if side == FULL_SIDE || multiplying > LONG_ENOUGH {
                let passing = time(&mut backend, |backend| backend.scale(&mut output, -1.0))?;
                let products = (REPEATS * rows * side * side) as f64 / multiplying.as_secs_f64();
                return Ok(Self {
                    // Each number is read and written.
                    bytes_per_s: (REPEATS * rows * side * 2 * size_of::<f32>()) as f64
                        / passing.as_secs_f64(),
                    float_products_per_s: products,
                    quantized_products_per_s: products,
                });
            }
            side *= 2;
        }
    }
}
