//! Writes a converted checkpoint's weights and configuration.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use half::bf16;
use nalgebra::DMatrix;
use reflexd_checkpoint::{FileError, files};
use reflexd_compute::WeightFormat;
use reflexd_model::{Checkpoint, MEMORY_EPSILON};
use serde_json::{Map, Value, json};

use crate::fit::{Fitter, LayerFit};
use crate::heads;
use crate::names::{LLAMA, MEMORY, in_layer};

/// The header is written last, into room that is left for it.
const HEADER_BYTES_A_TENSOR: usize = 256;

/// A table is scaled to this share of the root of its norm's epsilon. The norm then only multiplies by a constant.
const LINEAR_SHARE: f32 = 0.01;

/// A safetensors file that takes one tensor at a time.
struct Writer<'a> {
    path: &'a Path,
    file: File,
    header: Map<String, Value>,
    header_bytes: usize,
    data_bytes: usize,
}

impl<'a> Writer<'a> {
    fn create(path: &'a Path, most_tensors: usize) -> io::Result<Self> {
        let (mut file, header_bytes) = (File::create(path)?, most_tensors * HEADER_BYTES_A_TENSOR);
        file.seek(SeekFrom::Start(8 + header_bytes as u64))?;
        let header = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
        Ok(Self {
            path,
            file,
            header,
            header_bytes,
            data_bytes: 0,
        })
    }

    fn add_bytes(
        &mut self,
        name: String,
        float: WeightFormat,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<(), FileError> {
        let (dtype, start) = (format!("{float:?}").to_uppercase(), self.data_bytes);
        self.data_bytes += bytes.len();
        self.header.insert(
            name,
            json!({"dtype": dtype, "shape": shape, "data_offsets": [start, self.data_bytes]}),
        );
        self.file
            .write_all(bytes)
            .map_err(|error| FileError::new(self.path, error))
    }

    /// As bf16 if `like` is that. What is made here would underflow in f16.
    fn add(
        &mut self,
        name: String,
        like: WeightFormat,
        shape: &[usize],
        values: &[f32],
    ) -> Result<(), FileError> {
        if like != WeightFormat::Bf16 {
            return self.add_bytes(name, WeightFormat::F32, shape, bytemuck::cast_slice(values));
        }
        let rounded: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
        self.add_bytes(name, like, shape, bytemuck::cast_slice(&rounded))
    }

    fn finish(mut self) -> io::Result<()> {
        let mut header = Value::Object(self.header).to_string().into_bytes();
        if header.len() > self.header_bytes {
            return Err(io::Error::other("the tensors' names are too long"));
        }
        header.resize(self.header_bytes, b' ');
        self.file.rewind()?;
        self.file
            .write_all(&[&(self.header_bytes as u64).to_le_bytes(), &header[..]].concat())?;
        self.file.sync_all()
    }
}

fn renamed(name: &str) -> String {
    let parts = [
        (LLAMA.input_embeddings, MEMORY.input_embeddings),
        (LLAMA.attention_norm, MEMORY.attention_norm),
        (LLAMA.attention, MEMORY.attention),
        (LLAMA.mlp_norm, MEMORY.mlp_norm),
    ];
    parts
        .into_iter()
        .fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}

pub(crate) fn weights(
    source: &Checkpoint,
    fitter: &Fitter<'_>,
    fits: &[LayerFit],
    path: &Path,
    advance: &dyn Fn(),
) -> Result<(), FileError> {
    let (tensors, failed) = (&source.tensors, |error: io::Error| {
        FileError::new(path, error)
    });
    let is_replaced = |name: &str| {
        let part = fits
            .iter()
            .find_map(|fit| name.strip_prefix(&LLAMA.attention(fit.layer)));
        part.is_some_and(|part| part.starts_with(".v_proj.") || part == ".o_proj.weight")
    };
    let is_needed = |name: &str| name.ends_with(".weight") || name.ends_with(".bias");
    let mut kept: Vec<_> = tensors
        .iter()
        .filter(|(name, _)| is_needed(name) && !is_replaced(name))
        .collect();
    kept.sort_by_key(|&(name, _)| name);
    let mut writer = Writer::create(path, kept.len() + 3 * fits.len()).map_err(failed)?;
    for (name, tensor) in kept {
        let tensor = tensors.get(name, &tensor.shape)?;
        writer.add_bytes(
            renamed(name),
            tensor.format,
            &tensor.shape,
            &tensor.bytes()?,
        )?;
    }
    for layer in 0..source.config.num_hidden_layers {
        if let Some(fit) = fits.iter().find(|fit| fit.layer == layer) {
            add_layer(&mut writer, source, fit, fitter.table(fit))?;
        }
        advance();
    }
    writer.finish().map_err(failed)
}

fn add_layer(
    writer: &mut Writer<'_>,
    source: &Checkpoint,
    fit: &LayerFit,
    mut table: DMatrix<f32>,
) -> Result<(), FileError> {
    let (config, heads) = (&source.config, heads(source));
    let (name, size) = (
        format!("{}.o_proj.weight", LLAMA.attention(fit.layer)),
        heads.size,
    );
    let output = source
        .tensors
        .get(&name, &[config.hidden_size, heads.query_width()])?;
    let mut transposed =
        DMatrix::from_vec(heads.query_width(), config.hidden_size, output.values()?);
    for head in 0..heads.query {
        let folded = fit.heads[head / heads.group()]
            .map
            .transpose()
            .cast::<f32>()
            * transposed.rows(head * size, size);
        transposed.rows_mut(head * size, size).copy_from(&folded);
    }
    writer.add(
        renamed(&name),
        output.format,
        &output.shape,
        transposed.as_slice(),
    )?;

    let gain = (table.amax().max(1.0) / LINEAR_SHARE).log2().ceil().exp2();
    table *= MEMORY_EPSILON.sqrt() / gain;
    // The first layer converts exactly, which rounding would spoil.
    let like = if fit.layer == 0 {
        WeightFormat::F32
    } else {
        output.format
    };
    writer.add(
        MEMORY.memory(fit.layer),
        like,
        &[config.vocab_size, heads.kv_width()],
        table.as_slice(),
    )?;
    writer.add(
        format!("{}.m_norm.weight", MEMORY.attention(fit.layer)),
        output.format,
        &[size],
        &vec![gain; size],
    )
}

/// Returns what it has had to add to the published layout.
pub(crate) fn config(
    source: &Checkpoint,
    layers: &[usize],
    path: &Path,
) -> Result<Vec<&'static str>, FileError> {
    let (original, config): (Value, _) = (
        files::read_json(&source.path.join(files::CONFIG))?,
        &source.config,
    );
    let (heads, has) = (heads(source), |part: &str| {
        source.tensors.contains(&in_layer(0, part))
    });
    let rope = [&original["rope_scaling"], &original["rope_parameters"]]
        .into_iter()
        .find(|rope| rope.is_object());
    let rope = rope.unwrap_or(&Value::Null);
    let thetas =
        [rope, &original, &original["rope_parameters"]].map(|place| place["rope_theta"].as_f64());
    let has_qk_norm = source.model_type == "qwen3";
    let mut written = json!({
        "model_type": "memory", "architectures": ["MemoryForCausalLM"],
        "vocab_size": config.vocab_size, "hidden_size": config.hidden_size, "num_hidden_layers": config.num_hidden_layers,
        "intermediate_size": original["intermediate_size"], "hidden_act": "swish",
        "num_heads": heads.query, "num_kv_heads": heads.kv, "window_size": heads.window,
        "qk_norm": has_qk_norm, "qkv_bias": has("self_attn.q_proj.bias"), "use_gate": false,
        "norm_eps": original["rms_norm_eps"].as_f64().unwrap_or(1e-6),
        "rope_theta": thetas.into_iter().flatten().next().unwrap_or(10_000.0),
        "max_position_embeddings": config.trained_context, "tie_word_embeddings": config.tie_word_embeddings,
        "bos_token_id": original["bos_token_id"], "eos_token_id": original["eos_token_id"],
    });
    let is_scaled = ["rope_type", "type"]
        .iter()
        .any(|key| rope[key].as_str().is_some_and(|kind| kind != "default"));
    let keys = [
        (
            "memory_layers",
            layers.len() < config.num_hidden_layers,
            json!(layers),
        ),
        (
            "head_dim",
            heads.query_width() != config.hidden_size,
            json!(heads.size),
        ),
        (
            "qk_norm_eps",
            has_qk_norm && config.rms_norm_eps != MEMORY_EPSILON,
            written["norm_eps"].clone(),
        ),
        ("rope_scaling", is_scaled, rope.clone()),
    ];
    let mut extensions = Vec::new();
    for (key, _, value) in keys.into_iter().filter(|&(_, is_needed, _)| is_needed) {
        written[key] = value;
        extensions.push(key);
    }
    extensions.extend(
        (has("self_attn.o_proj.bias") || has("mlp.up_proj.bias")).then_some("further biases"),
    );
    std::fs::write(path, format!("{written:#}\n")).map_err(|error| FileError::new(path, error))?;
    Ok(extensions)
}
