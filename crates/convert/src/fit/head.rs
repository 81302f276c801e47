//! The linear algebra of one head's fit.
//!
//! The matrices that come in have keys in their upper half and values in the lower.

use nalgebra::DMatrix;

use crate::observations::SeenToken;

pub(super) type Matrix = DMatrix<f64>;

/// The prediction from a token's embedding counts as much as seeing the token this many times.
const PRIOR_COUNT: f64 = 2.0;

/// The ridge penalty on the prediction from embeddings.
const PREDICTION_PENALTY: f64 = 50.0;

/// The ridge penalty on `A`, as a share of the keys' variance.
const MAP_PENALTY: f64 = 1e-3;

/// The rounding of the keys' sums may amount to this share of their sum of squares. The penalty on
/// `A` is at least that, so that `A` is not fitted to rounding.
const ROUNDING: f64 = 1e-6;

/// `A` magnifies the rounding of the table by its condition number, so its singular values are
/// kept within this ratio.
const MIN_SINGULAR_RATIO: f64 = 0.1;

/// Where keys explain nothing, the table outweighs them by this much, so that their rounding does
/// not matter.
const TABLE_OVER_KEYS: f64 = 64.0;

/// No value that was seen may be stored larger than this, which is an eighth of what the cache can
/// hold. This limit takes precedence over `TABLE_OVER_KEYS`.
const MAX_STORED_VALUE: f64 = 8192.0;

const MAX_SVD_STEPS: usize = 10_000;

/// A ridge regression that predicts the seen tokens' mean keys and values from their features.
pub(super) struct Regression {
    /// How often each seen token came.
    counts: Vec<f64>,
    /// A column for each seen token.
    features: Matrix,
    /// A column of targets for each seen token, times this, gives the targets' coefficients.
    solver: Matrix,
}

pub(crate) struct HeadFit {
    /// This is `A`.
    pub(crate) map: Matrix,
    /// The head's part of the table is these times the features, plus the corrections.
    pub(super) coefficients: DMatrix<f32>,
    /// A column for each seen token, or none if the coefficients are exact.
    pub(super) corrections: DMatrix<f32>,
}

/// How far the mean of a token that came `count` times replaces the prediction for it.
fn trust(count: f64) -> f64 {
    count / (count + PRIOR_COUNT)
}

fn scale_columns(matrix: &Matrix, factor: impl Fn(usize) -> f64) -> Matrix {
    matrix.map_with_location(|_, column, x| x * factor(column))
}

impl Regression {
    /// `all_features` has a column for each token of the vocabulary, which ends in a one. Returns
    /// `None` if some are not finite.
    pub(super) fn new(all_features: &DMatrix<f32>, seen: &[SeenToken]) -> Option<Self> {
        let counts: Vec<f64> = seen.iter().map(|token| token.count.into()).collect();
        let features = Matrix::from_fn(all_features.nrows(), seen.len(), |row, place| {
            all_features[(row, seen[place].token.index())].into()
        });

        let weighted = scale_columns(&features, |place| PRIOR_COUNT * trust(counts[place]));
        let mut gram = &weighted * features.transpose();
        // The last feature is the constant, which has no penalty.
        for row in 0..features.nrows() - 1 {
            gram[(row, row)] += PREDICTION_PENALTY;
        }
        let solver = (gram.cholesky()?.inverse() * weighted).transpose();

        Some(Self {
            counts,
            features,
            solver,
        })
    }
}

/// The three distinct blocks of a sum of outer products of keys and values.
struct Blocks {
    keys: Matrix,
    /// This has a row for each element of a key, and a column for each of a value.
    cross: Matrix,
    values: Matrix,
}

impl Blocks {
    fn of(matrix: &Matrix) -> Self {
        let size = matrix.nrows() / 2;
        let block = |row, column| matrix.view((row, column), (size, size)).into_owned();
        Self {
            keys: block(0, 0),
            cross: block(0, size),
            values: block(size, size),
        }
    }
}

impl HeadFit {
    /// `coefficients` and `corrections` predict a token's key `k` and value `v`. The fit keeps
    /// those that predict its row of the table, which is `A⁻¹ v - k`.
    fn new(map: Matrix, coefficients: &Matrix, corrections: &Matrix) -> Option<Self> {
        let size = map.nrows();
        let inverse = map.clone().try_inverse()?;
        let for_table = |matrix: &Matrix| {
            let keys = matrix.rows(0, size);
            let values = matrix.rows(size, size);
            (&inverse * values - keys).cast()
        };
        Some(Self {
            coefficients: for_table(coefficients),
            corrections: for_table(corrections),
            map,
        })
    }

    /// For keys and values that are exactly `coefficients` times the features. Any `A` would do,
    /// so it is only a scale.
    pub(super) fn exact(coefficients: &Matrix, means: &Matrix) -> Option<Self> {
        let size = coefficients.nrows() / 2;
        let map = Matrix::identity(size, size) * min_singular_value(means);
        Self::new(map, coefficients, &Matrix::zeros(2 * size, 0))
    }

    /// Also returns the share of the values' variance that the fit leaves unexplained.
    pub(super) fn least_squares(
        regression: &Regression,
        means: &Matrix,
        outer_products: &Matrix,
    ) -> Option<(Self, f64)> {
        let counts = &regression.counts;
        let coefficients = means * &regression.solver;
        let residuals = means - &coefficients * &regression.features;
        let corrections = scale_columns(&residuals, |place| trust(counts[place]));

        // `A` has to explain how vectors vary around their token's mean, and how those means vary
        // around their predictions.
        let sums = scale_columns(means, |place| counts[place]);
        let within_tokens = outer_products - &sums * means.transpose();
        let between_tokens = &corrections * residuals.transpose() * PRIOR_COUNT;
        let scatter = Blocks::of(&(within_tokens + between_tokens));
        let uncentred = Blocks::of(outer_products);

        let map = ridge_map(&scatter, uncentred.keys.trace())?;
        let map = well_conditioned(map, min_singular_value(means))?;

        let size = map.nrows();
        let total_count: f64 = counts.iter().sum();
        let sum_of_values = sums.rows(size, size).column_sum();
        let variance = uncentred.values.trace() - sum_of_values.norm_squared() / total_count;
        let unexplained = squared_error(&map, scatter) / variance.max(f64::MIN_POSITIVE);

        let fit = Self::new(map, &coefficients, &corrections)?;
        Some((fit, unexplained))
    }
}

/// The ridge regression of values on keys.
fn ridge_map(scatter: &Blocks, key_sum_of_squares: f64) -> Option<Matrix> {
    let size = scatter.keys.nrows();
    let penalty = (MAP_PENALTY * scatter.keys.trace() / size as f64)
        .max(ROUNDING * key_sum_of_squares)
        .max(1e-9);
    let penalized = &scatter.keys + Matrix::identity(size, size) * penalty;
    Some(penalized.cholesky()?.solve(&scatter.cross).transpose())
}

/// Raises the map's singular values to at least `floor`, and to within `MIN_SINGULAR_RATIO`.
fn well_conditioned(map: Matrix, floor: f64) -> Option<Matrix> {
    let mut svd = map.try_svd_unordered(true, true, f64::EPSILON, MAX_SVD_STEPS)?;
    let floor = floor.max(svd.singular_values.max() * MIN_SINGULAR_RATIO);
    for value in &mut svd.singular_values {
        *value = value.max(floor);
    }
    svd.recompose().ok()
}

/// The sum of `|v - A k|²` over the vectors whose scatter this is.
fn squared_error(map: &Matrix, scatter: Blocks) -> f64 {
    let cross_term = map * scatter.cross * 2.0;
    let key_term = map * scatter.keys * map.transpose();
    (scatter.values - cross_term + key_term).trace()
}

/// The least that `A` may scale by, given each seen token's mean key and value. It is a power of
/// two, so that scaling by it rounds nothing.
fn min_singular_value(means: &Matrix) -> f64 {
    let size = means.nrows() / 2;
    let keys = means.rows(0, size);
    let values = means.rows(size, size);

    let to_outweigh_keys = values.norm() / keys.norm().max(f64::MIN_POSITIVE) / TABLE_OVER_KEYS;
    let to_fit_the_cache = values.amax() / MAX_STORED_VALUE;
    let scale = to_outweigh_keys.max(to_fit_the_cache).clamp(1e-9, 1.0);
    scale.log2().ceil().exp2()
}
