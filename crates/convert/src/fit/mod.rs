//! Fits each head's values as a linear map of its keys plus a row for each token:
//! `v = A k + t[token]`. The table then holds `A⁻¹ t`, and `A` is folded into the output
//! projection.
//!
//! A token's mean key and value are predicted from its embedding, so a token that the text lacks
//! still gets a row. What the text showed of a token corrects that prediction, the more so the more
//! often it came. `A` explains what is left. The first layer converts exactly.

mod head;

use nalgebra::DMatrix;
use reflexd_checkpoint::FileError;
use reflexd_model::Checkpoint;

use self::head::{HeadFit, Matrix, Regression};
use crate::heads;
use crate::names::{LLAMA, in_layer};
use crate::observations::Observations;

pub(crate) struct Fitter<'a> {
    checkpoint: &'a Checkpoint,
    observations: &'a Observations,
    /// A column for each token of the vocabulary, with its normalized embedding and then a one.
    features: DMatrix<f32>,
    regression: Regression,
}

pub(crate) struct LayerFit {
    pub(crate) layer: usize,
    /// The share of the values' variance that the fit misses. An exact fit has minus infinity, so
    /// that it sorts before any other.
    pub(crate) unexplained: f64,
    /// One for each KV head.
    pub(crate) heads: Vec<HeadFit>,
}

fn not_finite(checkpoint: &Checkpoint) -> FileError {
    FileError::new(
        &checkpoint.path,
        "its keys and values cannot be fitted, as some are not finite",
    )
}

fn read_values(
    checkpoint: &Checkpoint,
    name: &str,
    shape: &[usize],
) -> Result<Vec<f32>, FileError> {
    checkpoint.tensors.get(name, shape)?.values()
}

fn read_features(checkpoint: &Checkpoint) -> Result<DMatrix<f32>, FileError> {
    let hidden = checkpoint.config.hidden_size;
    let vocabulary = checkpoint.config.vocab_size;
    let embeddings = read_values(checkpoint, LLAMA.input_embeddings, &[vocabulary, hidden])?;

    let mut features = DMatrix::from_vec(hidden, vocabulary, embeddings);
    for mut column in features.column_iter_mut() {
        let mean_square = column.norm_squared() / hidden as f32;
        column /= (mean_square + checkpoint.config.rms_norm_eps).sqrt();
    }
    Ok(features.insert_row(hidden, 1.0))
}

/// Restates one of the first layer's projections as coefficients of the features: its weights times
/// the gains of the norm before it, and then its bias.
fn first_layer_coefficients(
    checkpoint: &Checkpoint,
    projection: &str,
) -> Result<Matrix, FileError> {
    let hidden = checkpoint.config.hidden_size;
    let width = heads(checkpoint).kv_width();
    let norm = in_layer(0, LLAMA.attention_norm);
    let projection = format!("{}.{projection}", LLAMA.attention(0));

    let gains = read_values(checkpoint, &format!("{norm}.weight"), &[hidden])?;
    let weights = read_values(
        checkpoint,
        &format!("{projection}.weight"),
        &[width, hidden],
    )?;
    let bias_name = format!("{projection}.bias");
    let bias = if checkpoint.tensors.contains(&bias_name) {
        read_values(checkpoint, &bias_name, &[width])?
    } else {
        vec![0.0; width]
    };

    Ok(Matrix::from_fn(width, hidden + 1, |row, column| {
        if column < hidden {
            f64::from(weights[row * hidden + column] * gains[column])
        } else {
            f64::from(bias[row])
        }
    }))
}

impl<'a> Fitter<'a> {
    pub(crate) fn new(
        checkpoint: &'a Checkpoint,
        observations: &'a Observations,
    ) -> Result<Self, FileError> {
        let features = read_features(checkpoint)?;
        let regression =
            Regression::new(&features, &observations.seen).ok_or_else(|| not_finite(checkpoint))?;
        Ok(Self {
            checkpoint,
            observations,
            features,
            regression,
        })
    }

    pub(crate) fn fit(&self, layer: usize) -> Result<LayerFit, FileError> {
        if layer == 0 {
            return self.fit_first_layer();
        }

        let mut fits = Vec::new();
        let mut total_unexplained = 0.0;
        for head in 0..heads(self.checkpoint).kv {
            let means = self.observations.means(layer, head);
            let outer_products = self.observations.outer_products(layer, head);
            let (fit, unexplained) =
                HeadFit::least_squares(&self.regression, &means, outer_products)
                    .ok_or_else(|| not_finite(self.checkpoint))?;
            fits.push(fit);
            total_unexplained += unexplained;
        }
        Ok(LayerFit {
            layer,
            unexplained: total_unexplained / fits.len() as f64,
            heads: fits,
        })
    }

    /// The first layer sees only the token itself, so its own weights give the exact fit.
    fn fit_first_layer(&self) -> Result<LayerFit, FileError> {
        let keys = first_layer_coefficients(self.checkpoint, "k_proj")?;
        let values = first_layer_coefficients(self.checkpoint, "v_proj")?;
        let heads = heads(self.checkpoint);
        let size = heads.size;

        let mut fits = Vec::new();
        for head in 0..heads.kv {
            let coefficients = Matrix::from_fn(2 * size, keys.ncols(), |row, column| {
                let projection = if row < size { &keys } else { &values };
                projection[(head * size + row % size, column)]
            });
            let means = self.observations.means(0, head);
            let fit =
                HeadFit::exact(&coefficients, &means).ok_or_else(|| not_finite(self.checkpoint))?;
            fits.push(fit);
        }
        Ok(LayerFit {
            layer: 0,
            unexplained: f64::NEG_INFINITY,
            heads: fits,
        })
    }

    /// The layer's table, with a column for each token of the vocabulary.
    pub(crate) fn table(&self, layer: &LayerFit) -> DMatrix<f32> {
        let heads = heads(self.checkpoint);
        let seen_tokens = &self.observations.seen;

        let mut table = DMatrix::zeros(heads.kv_width(), self.features.ncols());
        for (head, fit) in layer.heads.iter().enumerate() {
            let mut part = &fit.coefficients * &self.features;
            for (seen, correction) in seen_tokens.iter().zip(fit.corrections.column_iter()) {
                let mut column = part.column_mut(seen.token.index());
                column += correction;
            }
            table
                .rows_mut(head * heads.size, heads.size)
                .copy_from(&part);
        }
        table
    }
}
