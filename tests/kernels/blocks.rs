//! Random matrices in the quantized formats of GGUF files.

use std::io;
use std::ops::Range;

use fastrand::Rng;
use reflexd_compute::WeightFormat::*;
use reflexd_compute::{Group, MatrixSource, WeightFormat};

pub(crate) const FILE_FORMATS: [WeightFormat; 12] = [
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs,
];

pub(crate) struct Blocks {
    pub(crate) format: WeightFormat,
    columns: usize,
    rows: Vec<Vec<u8>>,
}

impl Blocks {
    /// Any bits, as long as each block's weights have a usual size.
    pub(crate) fn random(seed: u64, format: WeightFormat, rows: usize, columns: usize) -> Self {
        let (mut rng, mut weights) = (Rng::with_seed(seed), vec![0.0; format.block_weights()]);
        let mut block = || loop {
            let bytes: Vec<u8> = (0..format.bytes(1)).map(|_| rng.u8(..)).collect();
            format.decode(&bytes, &mut weights, f32::abs);
            if format.all_finite(&bytes)
                && (0.1..2.0).contains(&weights.iter().copied().fold(0.0, f32::max))
            {
                return bytes;
            }
        };
        let choice: Vec<Vec<u8>> = (0..37).map(|_| block()).collect();
        let row = |_| {
            (0..columns / format.block_weights())
                .flat_map(|_| rng.choice(&choice).unwrap().clone())
                .collect()
        };
        Self {
            format,
            columns,
            rows: (0..rows).map(row).collect(),
        }
    }
}

/// Q6_K with every level at -32, every scale at -128, and a unit of one.
pub(crate) fn largest_products(rows: usize) -> Blocks {
    let block = [&[0; 192][..], &[0x80; 16], &[0x00, 0x3c]].concat();
    Blocks {
        format: Q6K,
        columns: 256,
        rows: vec![block; rows],
    }
}

impl MatrixSource for Blocks {
    fn rows(&self) -> usize {
        self.rows.len()
    }

    fn columns(&self) -> usize {
        self.columns
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        let rows = out.chunks_mut(self.columns).zip(&self.rows[first_row..]);
        rows.for_each(|(out, bytes)| self.format.decode(bytes, out, |weight| weight));
        Ok(())
    }

    fn read_groups(&self, rows: Range<usize>) -> Option<io::Result<Vec<Group>>> {
        Some(Ok(self.rows[rows]
            .iter()
            .flat_map(|bytes| self.format.groups(bytes))
            .collect()))
    }
}
