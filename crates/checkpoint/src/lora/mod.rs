//! A LoRA adapter, as PEFT saves it.

mod config;
mod merged;

use std::collections::BTreeMap;
use std::path::Path;

use self::config::Config;
pub(crate) use self::merged::{Merged, merge};
use crate::error::FileError;
use crate::tensor::Tensor;
use crate::{files, quantized, safetensors};

/// The parts of a model that no text passes through have one of these in their names.
const OTHER_MODELS: [&str; 4] = ["vision", "visual", "audio", "multi_modal"];

/// What an adapter adds to one matrix: `scale * up * down`.
pub struct LoraFactors {
    /// PEFT's `lora_A`, with a row for each of the rank.
    pub down: Tensor,
    /// PEFT's `lora_B`, with a row for each output.
    pub up: Tensor,
    pub scale: f32,
}

impl LoraFactors {
    /// Returns the factors by their module, which has a name like `model.layers.0.mlp.up_proj`.
    pub fn open(folder: &Path) -> Result<BTreeMap<String, Self>, FileError> {
        let config = Config::read(folder)?;
        let path = folder.join(files::ADAPTER_WEIGHTS);
        let invalid = |problem: String| FileError::new(&path, problem);

        let mut by_module = BTreeMap::new();
        for (module, pair) in open_pairs(&path)? {
            let [Some(down), Some(up)] = pair else {
                return Err(invalid(format!("it has only one factor for {module:?}")));
            };
            let (&[rank, _], &[_, up_rank]) = (&down.shape[..], &up.shape[..]) else {
                return Err(invalid(format!(
                    "its factors for {module:?} are no matrices"
                )));
            };
            if rank != up_rank || !config.allows_rank(rank) {
                let expected = config.r;
                return Err(invalid(format!(
                    "its factors for {module:?} are not of the rank {expected}"
                )));
            }
            let scale = config.scale(rank);
            by_module.insert(module, Self { down, up, scale });
        }
        Ok(by_module)
    }

    /// The outputs and the inputs of the matrix that they adapt.
    pub fn shape(&self) -> [usize; 2] {
        [self.up.shape[0], self.down.shape[1]]
    }

    pub fn rank(&self) -> usize {
        self.down.shape[0]
    }
}

/// Returns each module's `lora_A` and `lora_B`.
fn open_pairs(path: &Path) -> Result<BTreeMap<String, [Option<Tensor>; 2]>, FileError> {
    if !path.exists() {
        return Err(FileError::new(path, "the adapter's weights are missing"));
    }
    let arrays = safetensors::open(path).map_err(|error| FileError::new(path, error))?;
    let mut pairs = BTreeMap::<String, [Option<Tensor>; 2]>::new();
    for array in arrays {
        let name = &array.name;
        if OTHER_MODELS.iter().any(|other| name.contains(other)) {
            continue;
        }
        let unsupported = || {
            let problem = format!("{name:?} is no LoRA factor of a linear layer");
            FileError::new(path, problem)
        };
        let (module, part) = name.split_once(".lora_").ok_or_else(unsupported)?;
        let [down, up] = pairs.entry(in_text_model(module)).or_default();
        let factor = match part {
            "A.weight" => down,
            "B.weight" => up,
            _ => return Err(unsupported()),
        };
        if factor.is_some() {
            let problem = format!("{name:?} adapts the same matrix as another tensor");
            return Err(FileError::new(path, problem));
        }
        *factor = quantized::floats(&array)?.pop();
    }
    if pairs.is_empty() {
        let problem = "the adapter has no tensors for a model of text";
        return Err(FileError::new(path, problem));
    }
    Ok(pairs)
}

/// What comes before a module's own name depends on the class that PEFT has wrapped.
fn in_text_model(module: &str) -> String {
    if let Some((_, in_layers)) = module.split_once(".layers.") {
        return format!("model.layers.{in_layers}");
    }
    let own = module.rsplit_once('.').map_or(module, |(_, own)| own);
    format!("model.{own}")
}
