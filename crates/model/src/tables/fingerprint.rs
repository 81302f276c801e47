//! Notices that a table's file has been overwritten with other weights, whose rows must not be mixed with the loaded ones.

use std::time::SystemTime;

use reflexd_checkpoint::Tensor;

/// Other weights differ in nearly every row, so a few tell them from a file that was touched or copied over itself.
const COMPARED_ROWS: usize = 32;

pub(super) struct Seal {
    modified: Option<SystemTime>,
    rows: Vec<Option<Vec<u8>>>,
}

/// `None` for a row that cannot be read, which is reported to the request that needs it.
fn spread_rows(tensor: &Tensor) -> impl Iterator<Item = Option<Vec<u8>>> {
    (0..tensor.shape[0])
        .step_by(tensor.shape[0].div_ceil(COMPARED_ROWS).max(1))
        .map(|row| {
            let mut bytes = vec![0; tensor.row_bytes()];
            tensor.read_bytes(row, &mut bytes).ok().map(|()| bytes)
        })
}

impl Seal {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self {
            modified: tensor.modified(),
            rows: spread_rows(tensor).collect(),
        }
    }

    pub(super) fn is_broken(&self, tensor: &Tensor) -> bool {
        let differs = |(now, before): (Option<Vec<u8>>, &Option<Vec<u8>>)| {
            now.is_some() && before.is_some() && now != *before
        };
        tensor.modified() != self.modified && spread_rows(tensor).zip(&self.rows).any(differs)
    }
}
