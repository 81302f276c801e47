//! Out-of-distribution detection: tells whether a state is like those that a task has had. A
//! certificate says nothing about any other.

use ndarray::Array2;

use super::example::{Example, Features, Split};
use super::head::Inputs;
use super::kmeans::Centroids;

const MAX_CENTROIDS: usize = 128;
const EXAMPLES_PER_CENTROID: usize = 8;

/// A smaller cluster is dropped, so that one outlier does not get states like it accepted.
const MIN_CLUSTER_SIZE: usize = 2;

/// The share of a question's usual traffic that may count as out of distribution.
const OUTLIER_SHARE: f64 = 0.01;

/// This margin accepts a state that differs from an accepted one only by rounding.
const SLACK: f32 = 1.02;

pub(super) struct OodDetector {
    /// The vectors that are compared: the encoder's, or where there are none the judge's hidden
    /// states.
    pub(super) inputs: Inputs,
    pub(super) centroids: Centroids,
    /// A state is accepted up to this squared distance from the nearest centroid.
    pub(super) max_distance: f32,
    /// Whether it is usual for a state to be longer than the encoder reads.
    pub(super) accepts_truncated: bool,
}

fn vector(inputs: Inputs, features: &Features) -> &[f32] {
    if inputs == Inputs::Encoder {
        &features.embedding
    } else {
        &features.hidden
    }
}

impl OodDetector {
    /// `examples` are those that the scorer gets right, newest first. Returns `None` if too few
    /// have a vector.
    pub(super) fn fit(examples: &[&Example]) -> Option<Self> {
        let has_embedding = examples
            .iter()
            .any(|example| !example.features.embedding.is_empty());
        let inputs = if has_embedding {
            Inputs::Encoder
        } else {
            Inputs::Hidden
        };
        let width = examples
            .iter()
            .map(|example| vector(inputs, &example.features).len())
            .find(|&len| len > 0)?;

        // The distances are measured on every second example of the certification sample. The other
        // splits are not typical, since they hold the decisions that were in doubt.
        let mut clustered = Vec::new();
        let mut held_out = Vec::new();
        let mut sampled = 0_usize;
        for example in examples {
            let vector = vector(inputs, &example.features);
            if vector.len() != width {
                continue;
            }
            let is_sampled = example.split == Split::Certification;
            sampled += usize::from(is_sampled);
            if is_sampled && sampled.is_multiple_of(2) {
                held_out.push(&example.features);
            } else {
                clustered.push(vector);
            }
        }

        let vectors = Array2::from_shape_fn((clustered.len(), width), |(row, column)| {
            clustered[row][column]
        });
        let max_clusters = clustered
            .len()
            .div_ceil(EXAMPLES_PER_CENTROID)
            .min(MAX_CENTROIDS);
        let centroids = Centroids::fit(&vectors, max_clusters, MIN_CLUSTER_SIZE);

        let mut distances: Vec<f32> = held_out
            .iter()
            .filter_map(|features| distance_to_nearest(&centroids, vector(inputs, features)))
            .collect();
        distances.sort_by(|a, b| b.total_cmp(a));
        let outliers = (OUTLIER_SHARE * distances.len() as f64) as usize;
        let max_distance = SLACK * distances.get(outliers)?;
        let accepts_truncated = held_out
            .iter()
            .filter(|features| features.is_truncated)
            .count()
            > outliers;
        Some(Self {
            inputs,
            centroids,
            max_distance,
            accepts_truncated,
        })
    }

    pub(super) fn accepts(&self, features: &Features) -> bool {
        if features.is_truncated && !self.accepts_truncated {
            return false;
        }
        let distance = distance_to_nearest(&self.centroids, vector(self.inputs, features));
        distance.is_some_and(|distance| distance <= self.max_distance)
    }
}

fn distance_to_nearest(centroids: &Centroids, vector: &[f32]) -> Option<f32> {
    centroids
        .squared_distances(vector)?
        .into_iter()
        .reduce(f32::min)
}

#[cfg(test)]
mod tests {
    use super::{Example, Features, OodDetector, Split};

    /// Draws a vector near one of two points.
    fn usual(rng: &mut fastrand::Rng) -> Vec<f32> {
        let centre = if rng.bool() { 10.0 } else { -10.0 };
        vec![centre + rng.f32(), rng.f32(), rng.f32()]
    }

    fn detector(features: impl Fn(Vec<f32>) -> Features) -> OodDetector {
        let mut rng = fastrand::Rng::with_seed(0);
        let example = |_| Example {
            split: Split::Certification,
            label: 0,
            features: features(usual(&mut rng)),
        };
        let examples: Vec<Example> = (0..1000).map(example).collect();
        OodDetector::fit(&examples.iter().collect::<Vec<_>>()).unwrap()
    }

    fn encoded(embedding: Vec<f32>) -> Features {
        Features {
            embedding,
            ..Features::default()
        }
    }

    #[test]
    fn usual_states_are_accepted_and_one_between_them_is_not() {
        let judged = |hidden| Features {
            hidden,
            ..Features::default()
        };
        for features in [encoded, judged] {
            let detector = detector(features);
            let mut rng = fastrand::Rng::with_seed(1);
            let accepted = (0..1000)
                .filter(|_| detector.accepts(&features(usual(&mut rng))))
                .count();
            assert!(accepted >= 970, "{accepted}");
            assert!(!detector.accepts(&features(vec![0.5; 3])));
            assert!(!detector.accepts(&Features::default()));
        }
    }

    #[test]
    fn a_state_that_the_encoder_cannot_read_to_its_end_is_accepted_only_where_that_is_usual() {
        let cut = |embedding| Features {
            is_truncated: true,
            ..encoded(embedding)
        };
        let state = cut(vec![10.5, 0.5, 0.5]);
        assert!(!detector(encoded).accepts(&state));
        assert!(detector(cut).accepts(&state));
    }
}
