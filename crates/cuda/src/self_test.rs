//! One small step through the kernels and cuBLAS, so that a broken installation shows before any request does.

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
        (first_row..)
            .zip(out.chunks_mut(SIDE))
            .for_each(|(index, row)| row.fill(index as f32));
        Ok(())
    }
}

pub(crate) fn run(backend: &mut impl Backend) -> Result<(), ComputeError> {
    let ramp = backend.load_matrix(&Ramp, WeightFormat::Bf16)?;
    let (mut ones, mut out) = (
        backend.buffer(1, SIDE, Precision::Half)?,
        backend.buffer(1, SIDE, Precision::Full)?,
    );
    backend.embed(&ramp, &[1], &mut ones);
    backend.matmul(&ones, &ramp, None, &mut out);
    let is_right = backend
        .read(&out, 0)?
        .iter()
        .copied()
        .eq((0..SIDE).map(|row| (row * SIDE) as f32));
    is_right
        .then_some(())
        .ok_or_else(|| ComputeError::Device("its result is wrong".into()))
}
