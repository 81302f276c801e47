//! Writes a converted checkpoint's weights: the original's under their new names, and the new ones
//! of each converted layer.

use std::path::Path;

use nalgebra::DMatrix;
use reflexd_checkpoint::{FileError, Tensor};
use reflexd_compute::WeightFormat;
use reflexd_model::{Checkpoint, HEAD_NORM_EPSILON};

use crate::fit::{Fitter, LayerFit};
use crate::heads;
use crate::names::{LLAMA, MEMORY};
use crate::safetensors::Writer;

/// A converted layer gets an output projection, a table and the table's norm.
const NEW_TENSORS_PER_LAYER: usize = 3;

/// Memory Attention normalizes a table's rows, and the fit assumes no norm. So a table is scaled
/// down to this share of the root of the norm's epsilon, where the norm only multiplies by a
/// constant.
const LINEAR_SHARE: f32 = 0.01;

/// `advance` is called once for each layer of the model.
pub(crate) fn write(
    source: &Checkpoint,
    fitter: &Fitter<'_>,
    fits: &[LayerFit],
    path: &Path,
    advance: &dyn Fn(),
) -> Result<(), FileError> {
    let mut kept: Vec<(&str, &Tensor)> = source
        .tensors
        .iter()
        .filter(|(name, _)| is_parameter(name) && !is_replaced(name, fits))
        .collect();
    kept.sort_by_key(|&(name, _)| name);

    let mut writer = Writer::create(path, kept.len() + NEW_TENSORS_PER_LAYER * fits.len())?;
    for (name, listed) in kept {
        let tensor = source.tensors.get(name, &listed.shape)?;
        let bytes = tensor.bytes()?;
        writer.add_bytes(renamed(name), tensor.format, &tensor.shape, &bytes)?;
    }

    for layer in 0..source.config.num_hidden_layers {
        if let Some(fit) = fits.iter().find(|fit| fit.layer == layer) {
            let format = add_output_projection(&mut writer, source, fit)?;
            add_table(&mut writer, source, layer, fitter.table(fit), format)?;
        }
        advance();
    }
    writer.finish()
}

/// A checkpoint may also hold buffers, such as rotary frequencies, which are not needed.
fn is_parameter(name: &str) -> bool {
    name.ends_with(".weight") || name.ends_with(".bias")
}

/// A converted layer has no value projection, and its output projection gets new weights.
fn is_replaced(name: &str, fits: &[LayerFit]) -> bool {
    fits.iter()
        .filter_map(|fit| name.strip_prefix(&LLAMA.attention(fit.layer)))
        .any(|rest| rest.starts_with(".v_proj.") || rest == ".o_proj.weight")
}

fn renamed(name: &str) -> String {
    name.replace(LLAMA.input_embeddings, MEMORY.input_embeddings)
        .replace(LLAMA.attention_norm, MEMORY.attention_norm)
        .replace(LLAMA.attention, MEMORY.attention)
        .replace(LLAMA.mlp_norm, MEMORY.mlp_norm)
}

/// Folds each head's map into the output projection. Returns the format of the original's.
fn add_output_projection(
    writer: &mut Writer<'_>,
    source: &Checkpoint,
    fit: &LayerFit,
) -> Result<WeightFormat, FileError> {
    let heads = heads(source);
    let hidden = source.config.hidden_size;
    let name = format!("{}.o_proj.weight", LLAMA.attention(fit.layer));
    let original = source.tensors.get(&name, &[hidden, heads.query_width()])?;

    // The file stores rows and `nalgebra` stores columns, so this is the projection's transpose.
    let mut transposed = DMatrix::from_vec(heads.query_width(), hidden, original.values()?);
    for query_head in 0..heads.query {
        let map = &fit.heads[query_head / heads.group()].map;
        let first_row = query_head * heads.size;
        let folded = map.transpose().cast::<f32>() * transposed.rows(first_row, heads.size);
        transposed
            .rows_mut(first_row, heads.size)
            .copy_from(&folded);
    }

    let values = transposed.as_slice();
    writer.add_values(renamed(&name), original.format, &original.shape, values)?;
    Ok(original.format)
}

/// Adds the table, scaled down, and a norm whose gain scales it up again.
fn add_table(
    writer: &mut Writer<'_>,
    source: &Checkpoint,
    layer: usize,
    mut table: DMatrix<f32>,
    format: WeightFormat,
) -> Result<(), FileError> {
    let heads = heads(source);
    // The gain is a power of two, which any format stores exactly.
    let min_gain = table.amax().max(1.0) / LINEAR_SHARE;
    let gain = min_gain.log2().ceil().exp2();
    table *= HEAD_NORM_EPSILON.sqrt() / gain;

    // The first layer converts exactly, which rounding would spoil.
    let table_format = if layer == 0 {
        WeightFormat::F32
    } else {
        format
    };
    let shape = [source.config.vocab_size, heads.kv_width()];
    writer.add_values(MEMORY.memory(layer), table_format, &shape, table.as_slice())?;

    let norm_name = format!("{}.m_norm.weight", MEMORY.attention(layer));
    writer.add_values(norm_name, format, &[heads.size], &vec![gain; heads.size])
}
