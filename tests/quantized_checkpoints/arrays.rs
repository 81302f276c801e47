//! Takes a folder's safetensors apart, so that a test can change them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) type Arrays = BTreeMap<String, Array>;

pub(crate) fn read(folder: &Path) -> Arrays {
    let mut arrays = Arrays::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|end| end != "safetensors") {
            continue;
        }
        let file = fs::read(path).unwrap();
        let (len, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        for (name, info) in header {
            let offset = |index: usize| info["data_offsets"][index].as_u64().unwrap() as usize;
            let array = Array {
                dtype: info["dtype"].as_str().unwrap().to_owned(),
                shape: serde_json::from_value(info["shape"].clone()).unwrap(),
                bytes: data[offset(0)..offset(1)].to_vec(),
            };
            arrays.insert(name, array);
        }
    }
    arrays
}

pub(crate) fn write(arrays: &Arrays, path: &Path) {
    let mut header = Map::new();
    let mut data = Vec::new();
    for (name, array) in arrays {
        let offsets = [data.len(), data.len() + array.bytes.len()];
        let info = json!({"dtype": array.dtype, "shape": array.shape, "data_offsets": offsets});
        header.insert(name.clone(), info);
        data.extend_from_slice(&array.bytes);
    }
    let header = serde_json::to_vec(&header).unwrap();
    let len = (header.len() as u64).to_le_bytes();
    fs::write(path, [&len[..], &header, &data].concat()).unwrap();
}

/// A copy of a checkpoint with other arrays. Its single file wins over any shards.
pub(super) fn edited(name: &str, edit: impl FnOnce(&mut Arrays)) -> tempfile::TempDir {
    let copy = super::copy(name);
    let mut arrays = read(copy.path());
    edit(&mut arrays);
    write(&arrays, &copy.path().join("model.safetensors"));
    copy
}

/// The names of the arrays that the weights of the first `down_proj` depend on.
pub(super) fn of_down_proj(name: &str) -> Vec<String> {
    let arrays = read(&super::folder(name));
    let first = arrays.keys().find(|name| name.contains("down_proj"));
    let (parent, _) = first.unwrap().split_once("down_proj").unwrap();
    let module = format!("{parent}down_proj");
    let is_unused = |name: &str| {
        let words = ["input_", "activation_", "weight_shape"];
        words.iter().any(|word| name.contains(word))
    };
    let names = arrays.keys().filter(|name| name.starts_with(&module));
    names.filter(|name| !is_unused(name)).cloned().collect()
}
