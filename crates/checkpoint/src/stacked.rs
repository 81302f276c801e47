//! Matrices of one width, one below the other, as a back end reads them.

use std::io;
use std::ops::Range;

use reflexd_quant::{Group, MatrixSource};

use crate::tensor::Tensor;

pub struct Stacked(pub Vec<Tensor>);

impl Stacked {
    /// Each tensor, with those of its rows that are among `rows`.
    fn pieces(&self, rows: Range<usize>) -> Vec<(&Tensor, Range<usize>)> {
        let mut pieces = Vec::new();
        let mut rows_above = 0;
        for tensor in &self.0 {
            let within = |row: usize| row.saturating_sub(rows_above).min(tensor.shape[0]);
            let piece = within(rows.start)..within(rows.end);
            if !piece.is_empty() {
                pieces.push((tensor, piece));
            }
            rows_above += tensor.shape[0];
        }
        pieces
    }

    fn groups(&self, rows: Range<usize>) -> io::Result<Vec<Group>> {
        let mut groups = Vec::new();
        for (tensor, rows) in self.pieces(rows) {
            let mut bytes = vec![0; rows.len() * tensor.row_bytes()];
            tensor
                .read_bytes(rows.start, &mut bytes)
                .map_err(|problem| io::Error::other(tensor.error(&problem)))?;
            groups.extend(tensor.format.groups(&bytes));
        }
        Ok(groups)
    }
}

impl MatrixSource for Stacked {
    fn rows(&self) -> usize {
        self.0.iter().map(|part| part.shape[0]).sum()
    }

    fn columns(&self) -> usize {
        self.0[0].shape[1]
    }

    fn read(&self, first_row: usize, mut out: &mut [f32]) -> io::Result<()> {
        for (tensor, rows) in self.pieces(first_row..first_row + out.len() / self.columns()) {
            let (piece, rest) = out.split_at_mut(rows.len() * self.columns());
            tensor.read(rows.start, piece).map_err(io::Error::other)?;
            out = rest;
        }
        Ok(())
    }

    fn read_groups(&self, rows: Range<usize>) -> Option<io::Result<Vec<Group>>> {
        let is_quantized = self.0.iter().all(|tensor| tensor.format.is_quantized());
        is_quantized.then(|| self.groups(rows))
    }
}
