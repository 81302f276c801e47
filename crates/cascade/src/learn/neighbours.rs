//! Lets a head on the encoder favour the option whose examples are nearest. One weight vector for
//! each option cannot follow an option that is expressed in many unlike ways.

use ndarray::{Array1, Array2, Axis};

use super::kmeans::Centroids;

const MAX_CENTROIDS: usize = 4096;
const MAX_CENTROIDS_PER_OPTION: usize = 64;

/// What an option's logit loses for a squared distance as large as the examples' variance.
const SHARPNESS: f32 = 5.0;

pub(super) struct Neighbours {
    pub(super) centroids: Centroids,
    /// The option of each centroid.
    pub(super) labels: Vec<u32>,
    /// What a logit loses for each unit of squared distance.
    pub(super) slope: f32,
}

impl Neighbours {
    /// There is a row for each of `labels`. Returns `None` if the rows are all alike.
    pub(super) fn fit(rows: &Array2<f32>, labels: &[usize], options: usize) -> Option<Self> {
        let slope = SHARPNESS / rows.var_axis(Axis(0), 0.0).sum();
        if !slope.is_finite() {
            return None;
        }

        let max_clusters = (MAX_CENTROIDS / options).min(MAX_CENTROIDS_PER_OPTION);
        let mut centroids = Array2::zeros((0, rows.ncols()));
        let mut centroid_labels = Vec::new();
        for option in 0..options {
            let own: Vec<usize> = (0..labels.len())
                .filter(|&row| labels[row] == option)
                .collect();
            let found = Centroids::fit(&rows.select(Axis(0), &own), max_clusters, 1);
            centroids.append(Axis(0), found.rows().view()).ok()?;
            centroid_labels.resize(centroids.nrows(), option as u32);
        }
        Some(Self {
            centroids: Centroids::new(centroids),
            labels: centroid_labels,
            slope,
        })
    }

    /// What each option's logit loses. An option without examples counts as being as far away as
    /// the farthest centroid.
    pub(super) fn penalties(&self, vector: &[f32], options: usize) -> Option<Array1<f32>> {
        let distances = self.centroids.squared_distances(vector)?;
        let farthest = distances.fold(0.0, |farthest: f32, &distance| farthest.max(distance));
        let mut nearest = Array1::from_elem(options, farthest);
        for (&label, distance) in self.labels.iter().zip(distances) {
            let known = nearest.get_mut(label as usize)?;
            *known = known.min(distance);
        }
        Some(nearest * self.slope)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::Neighbours;

    #[test]
    fn an_option_on_both_sides_of_another_is_nearest_on_both() {
        let neighbours = Neighbours::fit(&array![[-1.0], [0.0], [1.0]], &[0, 1, 0], 3).unwrap();
        for (vector, expected) in [
            (-1.0, [0.0, 1.0, 4.0]),
            (0.0, [1.0, 0.0, 1.0]),
            (1.0, [0.0, 1.0, 4.0]),
        ] {
            let distances = neighbours.penalties(&[vector], 3).unwrap() / neighbours.slope;
            assert_eq!(distances.to_vec(), expected);
        }
        assert!(Neighbours::fit(&array![[1.0], [1.0]], &[0, 1], 2).is_none());
    }
}
