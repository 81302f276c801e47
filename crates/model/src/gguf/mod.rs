//! GGUF files, as llama.cpp writes them. They are turned into what a folder from `transformers` would give.

mod config;
mod header;
mod names;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use self::config::Keys;
use self::header::Header;
use self::names::{QKV, QKV_AND_GATE, ROPE_DIVISORS, STRENGTHS};
use crate::architectures::names::in_layer;
use crate::config::{Architecture, AttentionShape, MAX_COUNT};
use crate::layers::in_each;
use crate::tensors::{Tensor, Tensors};
use crate::{Config, GenerationDefaults, LoadError};

pub type Metadata = Map<String, Value>;

pub(crate) struct Contents {
    pub(crate) config: Config,
    pub(crate) generation: GenerationDefaults,
    pub(crate) tensors: Tensors,
    pub(crate) metadata: Metadata,
}

/// Of one file, which need not hold a model.
pub fn read_metadata(path: &Path) -> Result<Metadata, LoadError> {
    Ok(read_header(path)?.metadata)
}

/// The names of all parts of a split file, given one such as `model-00002-of-00003.gguf`. Any other stands alone.
pub fn parts(name: &str) -> Vec<String> {
    let split = || {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let parse = |digits: &str| {
            digits
                .parse::<u16>()
                .ok()
                .filter(|&number| digits.len() == 5 && number > 0)
        };
        let numbers = parse(number).and(parse(count)).map(|count| 1..=count)?;
        Some(
            numbers
                .map(|number| format!("{stem}-{number:05}-of-{count}.gguf"))
                .collect(),
        )
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}

fn read_header(path: &Path) -> Result<Header, LoadError> {
    Header::read(path).map_err(|error| LoadError::file(path, error))
}

/// The first part's metadata, with the tensors of all.
fn read_parts(path: &Path) -> Result<Header, LoadError> {
    let paths: Vec<PathBuf> = match path.file_name().and_then(|name| name.to_str()) {
        Some(name) => parts(name)
            .into_iter()
            .map(|part| path.with_file_name(part))
            .collect(),
        None => vec![path.to_owned()],
    };
    if let Some(missing) = paths
        .iter()
        .find(|part| !part.exists())
        .filter(|_| paths.len() > 1)
    {
        return Err(LoadError::file(
            missing,
            "this part is missing; download the model again",
        ));
    }
    let mut whole = read_header(&paths[0])?;
    if let Some(count) = whole
        .metadata
        .get("split.count")
        .and_then(Value::as_u64)
        .filter(|&count| count > paths.len() as u64)
    {
        let problem = format!(
            "it is one of {count} parts, which must have names like model-00001-of-{count:05}.gguf"
        );
        return Err(LoadError::file(path, problem));
    }
    for (number, path) in paths.iter().enumerate().skip(1) {
        let part = read_header(path)?;
        if part
            .metadata
            .get("split.no")
            .is_none_or(|own| *own != number)
        {
            return Err(LoadError::file(
                path,
                format!("this is not part {} of the model", number + 1),
            ));
        }
        whole.tensors.extend(part.tensors);
    }
    Ok(whole)
}

pub(crate) fn open(path: &Path) -> Result<Contents, LoadError> {
    let invalid = |problem: String| LoadError::file(path, problem);
    let Header {
        metadata,
        tensors: listed,
    } = read_parts(path)?;
    let keys = Keys::new(&metadata).map_err(invalid)?;
    let find = |name: &str| listed.iter().find(|tensor| tensor.name == name);
    let divisors = find(ROPE_DIVISORS)
        .filter(|tensor| tensor.len() <= MAX_COUNT && !tensor.format.is_quantized());
    let divisors = divisors
        .map(Tensor::values)
        .transpose()?
        .unwrap_or_default();
    let mut config = keys
        .config(find, &divisors)
        .and_then(|json| Config::parse(&json))
        .map_err(invalid)?;

    let mut tensors = Tensors::new(path);
    let blocks = metadata[&format!("{}.block_count", keys.architecture)]
        .as_u64()
        .unwrap_or(0) as usize;
    for tensor in listed {
        let drafts = names::in_block(&tensor.name)
            .is_some_and(|(layer, _)| (config.layers.len()..blocks).contains(&layer));
        if !drafts && (tensor.name != ROPE_DIVISORS || divisors.is_empty()) {
            let name = names::translate(&tensor.name, keys.architecture == "gemma4");
            tensors.insert(
                name.ok_or_else(|| {
                    invalid(format!("the tensor {} is not supported", tensor.name))
                })?,
                tensor,
            );
        }
    }
    if let Architecture::Hybrid { is_folded } = &mut config.architecture {
        *is_folded = true;
        config
            .recurrence
            .iter_mut()
            .for_each(|shape| shape.takes_turns = true);
    }
    split_projections(&config, &mut tensors)?;
    if keys.architecture == "llama" {
        unpair_heads(&config, &mut tensors)?;
    }
    let generation = GenerationDefaults::parse(&keys.generation()).map_err(invalid)?;
    Ok(Contents {
        config,
        generation,
        tensors,
        metadata,
    })
}

/// Some files have a block's projections of one input in one tensor.
fn split_projections(config: &Config, tensors: &mut Tensors) -> Result<(), LoadError> {
    for (layer, own) in config.layers.iter().enumerate() {
        let mut split = |fused, parts: &[_]| {
            split(
                tensors,
                config.hidden,
                |part| in_layer(layer, part),
                fused,
                parts,
            )
        };
        match (own.attention, config.recurrence) {
            (Some(AttentionShape { heads, .. }), _) => {
                let queries = heads.query_width()
                    * (1 + usize::from(config.architecture.has_gated_attention()));
                let keys = heads.kv_width();
                split(
                    QKV,
                    &[
                        ("self_attn.q_proj", queries),
                        ("self_attn.k_proj", keys),
                        ("self_attn.v_proj", keys),
                    ],
                )?;
            }
            (None, Some(shape)) => {
                split(
                    QKV_AND_GATE,
                    &[
                        (QKV, shape.channels()),
                        ("linear_attn.in_proj_z", shape.value_width()),
                    ],
                )?;
                split(
                    STRENGTHS,
                    &["linear_attn.in_proj_b", "linear_attn.in_proj_a"]
                        .map(|part| (part, shape.value_heads)),
                )?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Each part comes with its number of rows.
fn split(
    tensors: &mut Tensors,
    inputs: usize,
    module: impl Fn(&str) -> String,
    fused: &str,
    parts: &[(&str, usize)],
) -> Result<(), LoadError> {
    for (kind, columns) in [("weight", inputs), ("bias", 1)] {
        let name = |part: &str| format!("{}.{kind}", module(part));
        if tensors.contains(&name(fused)) {
            let (whole, mut first) = (
                tensors.get(
                    &name(fused),
                    &[parts.iter().map(|part| part.1).sum(), columns],
                )?,
                0,
            );
            tensors.remove(&name(fused));
            for &(part, rows) in parts {
                tensors.insert(name(part), whole.rows(first..first + rows));
                first += rows;
            }
        }
    }
    Ok(())
}

/// llama.cpp turns a Llama's neighbouring elements together, so its converter interleaves the halves of each head.
fn unpair_heads(config: &Config, tensors: &mut Tensors) -> Result<(), LoadError> {
    for (layer, shape) in config.attention_layers() {
        let size = shape.heads.size;
        let halves: Vec<usize> = (0..size).step_by(2).chain((1..size).step_by(2)).collect();
        for (part, heads) in [("q", shape.heads.query), ("k", shape.heads.kv)] {
            for (kind, columns) in [("weight", config.hidden), ("bias", 1)] {
                let name = in_layer(layer, &format!("self_attn.{part}_proj.{kind}"));
                if tensors.contains(&name) {
                    let tensor = tensors.get(&name, &[heads * size, columns])?;
                    tensors.insert(name, tensor.select(in_each(heads, size, &halves)));
                }
            }
        }
    }
    Ok(())
}
