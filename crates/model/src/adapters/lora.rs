//! Reads an adapter into host memory, and checks that it fits a model.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use reflexd_checkpoint::{FileError, LoraFactors, files};
use reflexd_step::Adapter;

use crate::spec::Spec;

/// A step's coefficients for three fused modules of this rank still fit a GPU's scratch memory.
const MAX_RANK: usize = 512;

/// An adapter's factors by their module. A trainer may overwrite its files while it is served.
pub(super) struct Lora(pub(super) BTreeMap<String, Factors>);

pub(super) struct Factors {
    pub(super) rank: usize,
    /// There is a row for each of the rank.
    pub(super) down: Vec<f32>,
    /// There is a row for each output. The scale has been applied to it.
    pub(super) up: Vec<f32>,
}

/// Opens PEFT's folder, for the model of this spec.
pub(crate) fn open(folder: &Path, spec: &Spec) -> Result<Adapter, FileError> {
    let in_files = LoraFactors::open(folder)?;
    check_fit(&in_files, spec)
        .map_err(|problem| FileError::new(&folder.join(files::ADAPTER_WEIGHTS), problem))?;

    let mut lora = Lora(BTreeMap::new());
    for (module, in_file) in in_files {
        let mut factors = Factors {
            rank: in_file.rank(),
            down: in_file.down.values()?,
            up: in_file.up.values()?,
        };
        for weight in &mut factors.up {
            *weight *= in_file.scale;
        }
        lora.0.insert(module, factors);
    }
    Ok(Adapter {
        digest: lora.digest(),
        weights: Arc::new(lora),
    })
}

fn check_fit(in_files: &BTreeMap<String, LoraFactors>, spec: &Spec) -> Result<(), String> {
    let mut shapes = HashMap::new();
    for linear in &spec.linears {
        for (module, outputs) in linear.parts.iter().flat_map(|part| part.modules()) {
            shapes.insert(module, [outputs, linear.inputs]);
        }
    }

    for (module, factors) in in_files {
        let Some(&expected) = shapes.get(module.as_str()) else {
            return Err(format!(
                "it adapts {module:?}, which cannot be adapted here; it was made for another \
                 model, or for experts or the output layer, which are not supported"
            ));
        };
        let found = factors.shape();
        if found != expected {
            return Err(format!(
                "it was made for another model: its {module:?} has the shape {found:?}, \
                 and this model's has {expected:?}"
            ));
        }
        let rank = factors.rank();
        if rank > MAX_RANK {
            return Err(format!("its rank is {rank}, and the limit is {MAX_RANK}"));
        }
    }
    Ok(())
}

impl Lora {
    /// The disk's cache entries are found by this, so a change here turns them into misses.
    fn digest(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        for (module, factors) in &self.0 {
            let pieces = [
                module.as_bytes(),
                bytemuck::cast_slice(&factors.down),
                bytemuck::cast_slice(&factors.up),
            ];
            for piece in pieces {
                hasher.update(&(piece.len() as u64).to_le_bytes());
                hasher.update(piece);
            }
        }
        hasher.finalize().into()
    }
}
