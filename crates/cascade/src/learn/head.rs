//! A logistic regression from what is known of a decision to its options.

use std::sync::Arc;

use ndarray::{Array1, Array2, ArrayView1, ArrayViewMut1, Axis, s};

use super::descent::minimize;
use super::models::Sentence;
use super::neighbours::Neighbours;

/// Keeps the logarithm of a label that the judge rules out from outweighing all else.
pub(super) const LEAST_PROBABILITY: f64 = 1e-6;

/// Keeps an input that hardly varies from being blown up.
const LEAST_DEVIATION: f32 = 1e-4;

/// Neighbours say much of what the regression says, so beside them it counts for this much.
const SHARE_BESIDE_NEIGHBOURS: f32 = 0.6;

/// What is known of one decision. A part that was not computed is empty.
#[derive(Clone, Default)]
pub(crate) struct Features {
    /// The judge's probability for each option.
    pub(crate) judged: Vec<f64>,
    pub(crate) hidden: Vec<f32>,
    pub(crate) sentence: Vec<f32>,
    /// The state goes on past what the encoder has read.
    pub(crate) is_cut: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Inputs {
    Sentence,
    Labels,
    /// With the labels.
    Hidden,
}

pub(super) struct Head {
    pub(super) inputs: Inputs,
    /// A column for each option; a row for each input, and a last one of biases.
    pub(super) weights: Array2<f32>,
    pub(super) neighbours: Option<Arc<Neighbours>>,
}

impl Features {
    pub(crate) fn add(&mut self, sentence: &Sentence) {
        self.sentence.clone_from(&sentence.vector);
        self.is_cut = sentence.is_cut;
    }
}

impl Inputs {
    pub(super) const ALL: [Self; 3] = [Self::Sentence, Self::Labels, Self::Hidden];

    /// Clients and the file depend on these.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sentence => "encoder",
            Self::Labels => "labels",
            Self::Hidden => "hidden",
        }
    }

    pub(super) fn of(self, features: &Features) -> Option<Vec<f32>> {
        let labels = features
            .judged
            .iter()
            .map(|probability| probability.max(LEAST_PROBABILITY).ln() as f32);
        let row: Vec<f32> = match self {
            Self::Sentence => features.sentence.clone(),
            Self::Labels => labels.collect(),
            Self::Hidden if features.hidden.is_empty() => return None,
            Self::Hidden => labels.chain(features.hidden.iter().copied()).collect(),
        };
        (!row.is_empty()).then_some(row)
    }
}

/// Returns the logarithm of what it divided by.
fn softmax(logits: &mut ArrayViewMut1<'_, f32>) -> f32 {
    let top = logits.fold(f32::NEG_INFINITY, |top, &logit| top.max(logit));
    logits.mapv_inplace(|logit| (logit - top).exp());
    let total = logits.sum();
    *logits /= total;
    top + total.ln()
}

impl Head {
    /// `rows` has one for each of `labels`, which are below `options`. `penalty` weighs the squares of the weights.
    pub(super) fn fit(
        inputs: Inputs,
        rows: &Array2<f32>,
        labels: &[usize],
        options: usize,
        penalty: f32,
    ) -> Self {
        // Rows are centred and brought to length one, so that one penalty suits inputs of any scale and number.
        let (count, width) = (rows.nrows() as f32, rows.ncols());
        let mean = rows.sum_axis(Axis(0)) / count;
        let scale = rows
            .std_axis(Axis(0), 0.0)
            .mapv(|deviation| deviation.max(LEAST_DEVIATION) * (width as f32).sqrt());
        let mut x = Array2::ones((rows.nrows(), width + 1));
        x.slice_mut(s![.., ..width])
            .assign(&((rows - &mean) / &scale));

        let shaped = |flat: &Array1<f32>| {
            Array2::from_shape_fn((width + 1, options), |(i, k)| flat[i * options + k])
        };
        let evaluate = |flat: &Array1<f32>| {
            let (mut errors, mut loss) = (x.dot(&shaped(flat)), penalty / 2.0 * flat.dot(flat));
            for (mut row, &label) in errors.rows_mut().into_iter().zip(labels) {
                let logit = row[label];
                loss += softmax(&mut row) - logit;
                row[label] -= 1.0;
            }
            (
                loss / count,
                (Array1::from_iter(x.t().dot(&errors)) + flat * penalty) / count,
            )
        };
        let mut weights = shaped(&minimize((width + 1) * options, evaluate));

        let (mut slopes, mut biases) = weights.multi_slice_mut((s![..width, ..], s![width, ..]));
        slopes /= &scale.insert_axis(Axis(1));
        biases -= &mean.dot(&slopes);
        Self {
            inputs,
            weights,
            neighbours: None,
        }
    }

    pub(super) fn beside(&self, neighbours: Arc<Neighbours>) -> Self {
        Self {
            inputs: self.inputs,
            weights: &self.weights * SHARE_BESIDE_NEIGHBOURS,
            neighbours: Some(neighbours),
        }
    }

    /// The probability of each option, if the features have this head's inputs.
    pub(super) fn score(&self, features: &Features) -> Option<Vec<f64>> {
        let mut row = self
            .inputs
            .of(features)
            .filter(|row| row.len() + 1 == self.weights.nrows())?;
        let mut logits = Array1::zeros(self.weights.ncols());
        if let Some(neighbours) = &self.neighbours {
            logits -= &neighbours.penalties(&row, self.weights.ncols())?;
        }
        row.push(1.0);
        ArrayView1::from(&row)
            .iter()
            .zip(self.weights.rows())
            .for_each(|(&x, weights)| logits.scaled_add(x, &weights));
        // In 64 bits, so that very sure answers can still be told apart.
        let top = logits.fold(f32::NEG_INFINITY, |top, &logit| top.max(logit));
        let odds = logits.mapv(|logit| f64::from(logit - top).exp());
        Some((&odds / odds.sum()).to_vec())
            .filter(|scores| scores.iter().all(|score| score.is_finite()))
    }
}

/// What a head gives, or without one the judge.
pub(super) fn score(head: Option<&Head>, features: &Features) -> Option<Vec<f64>> {
    match head {
        Some(head) => head.score(features),
        None => Some(features.judged.clone()).filter(|judged| !judged.is_empty()),
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::{Features, Head, Inputs};

    #[test]
    fn with_little_penalty_it_finds_the_frequencies_of_its_labels() {
        let inputs = [100.0, 100.0, 100.0, 100.0, 103.0, 103.0, 103.0, 103.0];
        let rows = Array2::from_shape_fn(
            (8, 2),
            |(row, column)| if column == 0 { inputs[row] } else { 7.0 },
        );
        let head = Head::fit(Inputs::Sentence, &rows, &[0, 0, 1, 2, 0, 1, 2, 2], 3, 1e-4);
        for (input, expected) in [(100.0, [0.5, 0.25, 0.25]), (103.0, [0.25, 0.25, 0.5])] {
            let scores = head
                .score(&Features {
                    sentence: vec![input, 7.0],
                    ..Features::default()
                })
                .unwrap();
            assert!(
                scores
                    .iter()
                    .zip(expected)
                    .all(|(score, p)| (score - p).abs() < 0.005),
                "{scores:?}"
            );
        }
        assert_eq!(
            head.score(&Features {
                sentence: vec![1.0],
                ..Features::default()
            }),
            None
        );
    }
}
