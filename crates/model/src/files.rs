//! The files of a checkpoint that this crate reads.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::LoadError;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The names of the files that hold the weights: the shards if the folder has an index, or else the single file.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>, LoadError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = folder.join(WEIGHTS_INDEX);
    // A model saved twice into one folder can leave a stale index. Like `transformers`, prefer the single file.
    if folder.join(WEIGHTS).exists() || !path.exists() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let shards: BTreeSet<String> = read_json::<Index>(&path)?
        .weight_map
        .into_values()
        .collect();
    let is_inside = |name: &&String| {
        Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
    };
    match shards.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(LoadError::file(
            &path,
            format!("the shard {name:?} is outside the model's folder"),
        )),
        None => Ok(shards),
    }
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|error| LoadError::file(path, error))?;
    // Windows editors put a byte order mark first.
    let json = &mut serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    serde_path_to_error::deserialize(json).map_err(|error| LoadError::file(path, error))
}
