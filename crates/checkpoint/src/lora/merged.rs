//! A matrix with its adapter, which is added to its rows as they are read. No family or back end
//! then knows of the adapter.

use std::ops::Range;
use std::path::Path;

use half::f16;
use half::slice::HalfFloatSliceExt;
use reflexd_quant::WeightFormat;

use super::LoraFactors;
use crate::error::FileError;
use crate::files;
use crate::tensor::Tensor;
use crate::tensors::Tensors;

/// Applies the adapter in `folder` to the tensors of its base.
pub(crate) fn merge(folder: &Path, tensors: &mut Tensors) -> Result<(), FileError> {
    for (module, factors) in LoraFactors::open(folder)? {
        let name = format!("{module}.weight");
        let base = tensors.get(&name, &factors.shape()).map_err(|error| {
            let problem = format!("it does not fit its base: {error}");
            FileError::new(&folder.join(files::ADAPTER_WEIGHTS), problem)
        })?;
        if base.format.is_quantized() || base.is_widened() {
            return Err(base.error(
                "is quantized, so no adapter can be merged into it; \
                 use the original base, with --quant",
            ));
        }
        tensors.insert(name, Tensor::merged(Merged { base, factors }));
    }
    Ok(())
}

pub(crate) struct Merged {
    pub(crate) base: Tensor,
    pub(crate) factors: LoraFactors,
}

impl Merged {
    /// An adapter's changes are small beside the weights, and bf16 would round much of them away.
    /// f16 has three more bits in the same space, and no weight comes near its limit.
    pub(crate) fn format(&self) -> WeightFormat {
        match self.base.format {
            WeightFormat::F32 => WeightFormat::F32,
            _ => WeightFormat::F16,
        }
    }

    /// Fills `out` with these rows, in its format.
    pub(crate) fn read(&self, rows: Range<usize>, out: &mut [u8]) -> Result<(), FileError> {
        let values = self.values(rows)?;
        if self.format() == WeightFormat::F32 {
            out.copy_from_slice(bytemuck::cast_slice(&values));
        } else {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            out.copy_from_slice(bytemuck::cast_slice(&halves));
        }
        Ok(())
    }

    fn values(&self, rows: Range<usize>) -> Result<Vec<f32>, FileError> {
        let columns = self.base.columns();
        let rank = self.factors.rank();
        let mut values = self.base.rows(rows.clone()).values()?;
        let up = self.factors.up.rows(rows).values()?;
        let down = self.factors.down.values()?;
        for (row, coefficients) in values.chunks_mut(columns).zip(up.chunks(rank)) {
            for (coefficient, direction) in coefficients.iter().zip(down.chunks(columns)) {
                let factor = self.factors.scale * coefficient;
                for (value, step) in row.iter_mut().zip(direction) {
                    *value += factor * step;
                }
            }
        }
        Ok(values)
    }
}
