//! One small step through the kernels and cuBLAS, so that a broken installation shows before any
//! request does.

use std::io;

use reflexd_compute::{Backend, ComputeError, MatrixSource, Precision, WeightFormat};

const SIDE: usize = 64;

/// Each number is its row's index.
struct Ramp;

impl MatrixSource for Ramp {
    fn rows(&self) -> usize {
        SIDE
    }

    fn columns(&self) -> usize {
        SIDE
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        for (index, row) in (first_row..).zip(out.chunks_mut(SIDE)) {
            row.fill(index as f32);
        }
        Ok(())
    }
}

pub(crate) fn run(backend: &mut impl Backend) -> Result<(), ComputeError> {
    let ramp = backend.load_matrix(&Ramp, WeightFormat::Bf16)?;
    let mut ones = backend.buffer(1, SIDE, Precision::Half)?;
    let mut out = backend.buffer(1, SIDE, Precision::Full)?;
    backend.embed(&ramp, &[1], &mut ones);
    backend.matmul(&ones, &ramp, None, &mut out);

    let expected: Vec<f32> = (0..SIDE).map(|row| (row * SIDE) as f32).collect();
    if backend.read(&out, 0)? != expected {
        return Err(ComputeError::Device("its result is wrong".into()));
    }
    Ok(())
}
