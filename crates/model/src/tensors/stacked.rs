//! Matrices of one width, one below the other, as a back end reads them.

use std::io;
use std::ops::Range;

use reflexd_compute::{Group, MatrixSource};

use super::Tensor;

pub(crate) struct Stacked(pub(crate) Vec<Tensor>);

impl Stacked {
    /// Each tensor, with those of its rows that are among `rows`.
    fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let pieces = self.0.iter().scan(0, move |above, tensor| {
            let own = |row: usize| row.saturating_sub(*above).min(tensor.shape[0]);
            let piece = own(rows.start)..own(rows.end);
            *above += tensor.shape[0];
            Some((tensor, piece))
        });
        pieces.filter(|(_, rows)| !rows.is_empty())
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
            let piece;
            (piece, out) = out.split_at_mut(rows.len() * self.columns());
            tensor.read(rows.start, piece)?;
        }
        Ok(())
    }

    fn read_groups(&self, rows: Range<usize>) -> Option<io::Result<Vec<Group>>> {
        let read = || {
            let mut groups = Vec::new();
            for (tensor, rows) in self.pieces(rows) {
                let mut bytes = vec![0; rows.len() * tensor.row_bytes()];
                tensor
                    .read_bytes(rows.start, &mut bytes)
                    .map_err(|problem| tensor.blame(&problem))?;
                groups.extend(tensor.format.groups(&bytes));
            }
            Ok(groups)
        };
        self.0
            .iter()
            .all(|tensor| tensor.format.is_quantized())
            .then(read)
    }
}
