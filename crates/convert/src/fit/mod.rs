//! Fits each head's values as `v = A k + t[token]`. The table then holds `A⁻¹ t`, and the output projection takes `A`.
//!
//! A token's mean key and value are predicted from its embedding, and corrected by what the text showed of it, the more
//! the oftener it came. `A` explains what that leaves.

use nalgebra::DMatrix;
use reflexd_checkpoint::FileError;
use reflexd_model::Checkpoint;

use crate::heads;
use crate::names::{LLAMA, in_layer};
use crate::observations::Observations;

type Matrix = DMatrix<f64>;

/// The prediction from a token's embedding counts as so many sightings of it.
const PRIOR_SIGHTINGS: f64 = 2.0;

/// Ridge penalties: on that prediction, and on `A` as a share of the keys' variance.
const PREDICTION_PENALTY: f64 = 50.0;
const MAP_PENALTY: f64 = 1e-3;

/// `A` magnifies the rounding of the table by its condition number, so its singular values are kept within this ratio.
const LEAST_SINGULAR_RATIO: f64 = 0.1;

/// Where keys explain nothing, the table outweighs them by this much, so that their rounding does not matter.
const TABLE_OVER_KEYS: f64 = 64.0;

/// But no value that was seen may become larger than this, an eighth of what the cache holds.
const LARGEST_STORED: f64 = 8192.0;

/// Of the keys' sum of squares, what the rounding of their sums may amount to.
const ROUNDING: f64 = 1e-6;

const MOST_SVD_STEPS: usize = 10_000;

pub(crate) struct Fitter<'a> {
    checkpoint: &'a Checkpoint,
    observations: &'a Observations,
    /// A column for each token of the vocabulary: its normalized embedding, and a one.
    features: DMatrix<f32>,
    seen_features: Matrix,
    /// Turns a column for each seen token into the coefficients that predict it from the features.
    regression: Matrix,
}

pub(crate) struct LayerFit {
    pub(crate) layer: usize,
    /// The share of the values' variance that the fit misses.
    pub(crate) unexplained: f64,
    pub(crate) heads: Vec<HeadFit>,
}

pub(crate) struct HeadFit {
    /// `A`.
    pub(crate) map: Matrix,
    /// Its part of the table is these times the features, plus a correction for each seen token.
    coefficients: DMatrix<f32>,
    corrections: DMatrix<f32>,
}

fn scale_columns(matrix: &Matrix, factor: impl Fn(usize) -> f64) -> Matrix {
    matrix.map_with_location(|_, column, x| x * factor(column))
}

/// From each seen token's mean key and value. It is a power of two, so that scaling by it rounds nothing.
fn least_singular_value(means: &Matrix) -> f64 {
    let size = means.nrows() / 2;
    let (keys, values) = (means.rows(0, size), means.rows(size, size));
    let ratio = values.norm() / keys.norm().max(f64::MIN_POSITIVE) / TABLE_OVER_KEYS;
    ratio
        .max(values.amax() / LARGEST_STORED)
        .clamp(1e-9, 1.0)
        .log2()
        .ceil()
        .exp2()
}

impl HeadFit {
    /// The other two have keys in their upper half, and values in the lower.
    fn new(map: Matrix, coefficients: &Matrix, corrections: &Matrix) -> Option<Self> {
        let (size, inverse) = (map.nrows(), map.clone().try_inverse()?);
        let for_table =
            |both: &Matrix| (&inverse * both.rows(size, size) - both.rows(0, size)).cast();
        Some(Self {
            coefficients: for_table(coefficients),
            corrections: for_table(corrections),
            map,
        })
    }
}

impl<'a> Fitter<'a> {
    pub(crate) fn new(
        checkpoint: &'a Checkpoint,
        observations: &'a Observations,
    ) -> Result<Self, FileError> {
        let (hidden, vocabulary) = (checkpoint.config.hidden_size, checkpoint.config.vocab_size);
        let embeddings = checkpoint
            .tensors
            .get(LLAMA.input_embeddings, &[vocabulary, hidden])?
            .values()?;
        let mut features = DMatrix::from_vec(hidden, vocabulary, embeddings);
        for mut column in features.column_iter_mut() {
            column /=
                (column.norm_squared() / hidden as f32 + checkpoint.config.rms_norm_eps).sqrt();
        }
        let features = features.insert_row(hidden, 1.0);
        let seen = &observations.tokens;
        let seen_features = Matrix::from_fn(hidden + 1, seen.len(), |row, place| {
            features[(row, seen[place].0.index())].into()
        });
        let mut fitter = Self {
            checkpoint,
            observations,
            features,
            seen_features,
            regression: Matrix::zeros(0, 0),
        };
        let weighted = scale_columns(&fitter.seen_features, |place| {
            PRIOR_SIGHTINGS * fitter.trust(place)
        });
        let mut normal = &weighted * fitter.seen_features.transpose();
        // The constant has no penalty.
        (0..hidden).for_each(|row| normal[(row, row)] += PREDICTION_PENALTY);
        fitter.regression =
            (normal.cholesky().ok_or_else(|| fitter.unfit())?.inverse() * weighted).transpose();
        Ok(fitter)
    }

    fn unfit(&self) -> FileError {
        FileError::new(
            &self.checkpoint.path,
            "its keys and values cannot be fitted, as some are not finite",
        )
    }

    fn sightings(&self, place: usize) -> f64 {
        self.observations.tokens[place].1.into()
    }

    /// How far a seen token's own mean replaces the prediction.
    fn trust(&self, place: usize) -> f64 {
        self.sightings(place) / (self.sightings(place) + PRIOR_SIGHTINGS)
    }

    pub(crate) fn fit(&self, layer: usize) -> Result<LayerFit, FileError> {
        let heads = 0..heads(self.checkpoint).kv;
        if layer == 0 {
            let projections = [
                self.first_projection("k_proj")?,
                self.first_projection("v_proj")?,
            ];
            let heads = heads
                .map(|head| self.exact_head(head, &projections))
                .collect::<Option<_>>();
            return Ok(LayerFit {
                layer,
                unexplained: f64::NEG_INFINITY,
                heads: heads.ok_or_else(|| self.unfit())?,
            });
        }
        let fits = heads
            .map(|head| self.fit_head(layer, head))
            .collect::<Option<Vec<_>>>();
        let (heads, shares): (Vec<HeadFit>, Vec<f64>) =
            fits.ok_or_else(|| self.unfit())?.into_iter().unzip();
        Ok(LayerFit {
            layer,
            unexplained: shares.iter().sum::<f64>() / shares.len() as f64,
            heads,
        })
    }

    /// The first layer sees the token alone, so its projections are coefficients of the features already.
    fn first_projection(&self, name: &str) -> Result<Matrix, FileError> {
        let Checkpoint {
            config, tensors, ..
        } = self.checkpoint;
        let (hidden, width) = (config.hidden_size, heads(self.checkpoint).kv_width());
        let name = |kind: &str| format!("{}.{name}.{kind}", LLAMA.attention(0));
        let gain = tensors
            .get(
                &in_layer(0, &format!("{}.weight", LLAMA.attention_norm)),
                &[hidden],
            )?
            .values()?;
        let weights = tensors.get(&name("weight"), &[width, hidden])?.values()?;
        let bias = if tensors.contains(&name("bias")) {
            tensors.get(&name("bias"), &[width])?.values()?
        } else {
            vec![0.0; width]
        };
        let coefficient = |row, column| {
            gain.get(column)
                .map_or(bias[row], |gain| weights[row * hidden + column] * gain)
        };
        Ok(DMatrix::<f32>::from_fn(width, hidden + 1, coefficient).cast())
    }

    fn exact_head(&self, head: usize, projections: &[Matrix; 2]) -> Option<HeadFit> {
        let size = heads(self.checkpoint).size;
        let both = |row: usize, column| projections[row / size][(head * size + row % size, column)];
        let coefficients = Matrix::from_fn(2 * size, self.features.nrows(), both);
        let map =
            Matrix::identity(size, size) * least_singular_value(&self.observations.of(0, head).0);
        HeadFit::new(map, &coefficients, &Matrix::zeros(2 * size, 0))
    }

    /// Also returns the share of the values' variance that is left.
    fn fit_head(&self, layer: usize, head: usize) -> Option<(HeadFit, f64)> {
        let (means, products) = self.observations.of(layer, head);
        let size = means.nrows() / 2;
        let coefficients = &means * &self.regression;
        let surprises = &means - &coefficients * &self.seen_features;
        let corrections = scale_columns(&surprises, |place| self.trust(place));
        let sums = scale_columns(&means, |place| self.sightings(place));
        let scatter = products - &sums * means.transpose()
            + &corrections * surprises.transpose() * PRIOR_SIGHTINGS;
        let block = |of: &Matrix, row, column| of.view((row, column), (size, size)).into_owned();
        let (keys, across, values) = (
            block(&scatter, 0, 0),
            block(&scatter, 0, size),
            block(&scatter, size, size),
        );

        let penalty = (MAP_PENALTY * keys.trace() / size as f64)
            .max(ROUNDING * block(products, 0, 0).trace());
        let penalty = Matrix::identity(size, size) * penalty.max(1e-9);
        let map = (&keys + penalty).cholesky()?.solve(&across).transpose();
        let mut svd = map.try_svd_unordered(true, true, f64::EPSILON, MOST_SVD_STEPS)?;
        let least =
            least_singular_value(&means).max(svd.singular_values.max() * LEAST_SINGULAR_RATIO);
        svd.singular_values.apply(|value| *value = value.max(least));
        let map = svd.recompose().ok()?;

        let left = (values - &map * across * 2.0 + &map * keys * map.transpose()).trace();
        let total: f64 = (0..means.ncols()).map(|place| self.sightings(place)).sum();
        let variance = block(products, size, size).trace()
            - sums.rows(size, size).column_sum().norm_squared() / total;
        Some((
            HeadFit::new(map, &coefficients, &corrections)?,
            left / variance.max(f64::MIN_POSITIVE),
        ))
    }

    /// A column for each token of the vocabulary.
    pub(crate) fn table(&self, fit: &LayerFit) -> DMatrix<f32> {
        let heads = heads(self.checkpoint);
        let mut table = DMatrix::zeros(heads.kv_width(), self.features.ncols());
        for (head, fit) in fit.heads.iter().enumerate() {
            let mut own = &fit.coefficients * &self.features;
            for ((token, _), correction) in self
                .observations
                .tokens
                .iter()
                .zip(fit.corrections.column_iter())
            {
                own.column_mut(token.index()).axpy(1.0, &correction, 1.0);
            }
            table
                .rows_mut(head * heads.size, heads.size)
                .copy_from(&own);
        }
        table
    }
}
