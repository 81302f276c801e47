//! A device's peak bandwidth and arithmetic, which a benchmark compares its results with.

use std::io;
use std::time::{Duration, Instant};

use reflexd_quant::{MatrixSource, WeightFormat};

use crate::backend::{Backend, Precision};
use crate::error::ComputeError;

/// The side of a matrix that is far larger than a GPU's caches.
const FULL_SIDE: usize = 16384;
const LEAST_SIDE: usize = 128;
const REPEATS: usize = 8;

/// A measurement that takes this long is large enough for the device to reach its full speed.
const LONG_ENOUGH: Duration = Duration::from_millis(100);

/// A device's peak rates. A product here is one multiplication and one addition.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    pub bytes_per_s: f64,
    pub float_products_per_s: f64,
    pub quantized_products_per_s: f64,
}

/// A square matrix of arbitrary numbers. Zeros would not do, because a GPU multiplies them faster.
struct Noise {
    side: usize,
}

impl MatrixSource for Noise {
    fn rows(&self) -> usize {
        self.side
    }

    fn columns(&self) -> usize {
        self.side
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        for (value, place) in out.iter_mut().zip(first_row * self.columns()..) {
            let hash = (place as u32).wrapping_mul(0x9e37_79b9);
            *value = f32::from((hash >> 24) as i8) / 128.0;
        }
        Ok(())
    }
}

/// The shortest of three tries at running an operation `REPEATS` times.
fn best_time<B: Backend>(
    backend: &mut B,
    mut operate: impl FnMut(&mut B),
) -> Result<Duration, ComputeError> {
    let mut best = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        for _ in 0..REPEATS {
            operate(backend);
        }
        backend.finish()?;
        best = best.min(start.elapsed());
    }
    Ok(best)
}

impl Ceilings {
    /// Measures a pass over a large buffer and a large 16-bit product. The product also stands for
    /// quantized weights, which a GPU multiplies in the same way.
    pub fn of_operations(mut backend: impl Backend) -> Result<Self, ComputeError> {
        let mut side = LEAST_SIDE;
        loop {
            let rows = side / 8;
            let weights = backend.load_matrix(&Noise { side }, WeightFormat::Bf16)?;
            let mut input = backend.buffer(rows, side, Precision::Half)?;
            let mut output = backend.buffer(rows, side, Precision::Full)?;
            let row_numbers: Vec<u32> = (0..rows as u32).collect();
            backend.embed(&weights, &row_numbers, &mut input);
            backend.finish()?;

            let matmul_time = best_time(&mut backend, |backend| {
                backend.matmul(&input, &weights, None, &mut output)
            })?;
            if side < FULL_SIDE && matmul_time <= LONG_ENOUGH {
                side *= 2;
                continue;
            }

            let pass_time = best_time(&mut backend, |backend| backend.scale(&mut output, -1.0))?;
            // A pass both reads and writes each number.
            let bytes = REPEATS * rows * side * 2 * size_of::<f32>();
            let products = REPEATS * rows * side * side;
            let products_per_s = products as f64 / matmul_time.as_secs_f64();
            return Ok(Self {
                bytes_per_s: bytes as f64 / pass_time.as_secs_f64(),
                float_products_per_s: products_per_s,
                quantized_products_per_s: products_per_s,
            });
        }
    }
}
