//! The centres of clusters of vectors, by k-means, and how far a vector is from them.

use std::collections::HashSet;

use ndarray::{Array1, Array2, ArrayView1, Axis};

const ROUNDS: usize = 4;

pub(super) struct Centres {
    /// One in each row.
    rows: Array2<f32>,
    squared_norms: Array1<f32>,
}

impl Centres {
    pub(super) fn new(rows: Array2<f32>) -> Self {
        Self {
            squared_norms: rows.map_axis(Axis(1), |row| row.dot(&row)),
            rows,
        }
    }

    /// Starts from the first distinct `vectors`, and drops a cluster that has under `least_members`, which is not 0.
    pub(super) fn find(vectors: &Array2<f32>, most: usize, least_members: usize) -> Self {
        let mut seen = HashSet::new();
        let distinct =
            (0..vectors.nrows()).filter(|&row| seen.insert(vectors.row(row).mapv(f32::to_bits)));
        let first: Vec<usize> = distinct.take(most).collect();
        let mut centres = Self::new(vectors.select(Axis(0), &first));
        for _ in 0..ROUNDS {
            centres = centres.moved_to_the_means(vectors, least_members);
        }
        centres
    }

    fn moved_to_the_means(&self, vectors: &Array2<f32>, least_members: usize) -> Self {
        let mut sums = Array2::<f32>::zeros(self.rows.raw_dim());
        let mut members = vec![0; self.rows.nrows()];
        let products = vectors.dot(&self.rows.t());
        for (vector, products) in vectors.rows().into_iter().zip(products.rows()) {
            // The vector's own norm is the same for every centre.
            let distances = &self.squared_norms - &(&products * 2.0);
            if let Some(nearest) =
                (0..distances.len()).min_by(|&a, &b| distances[a].total_cmp(&distances[b]))
            {
                sums.row_mut(nearest).scaled_add(1.0, &vector);
                members[nearest] += 1;
            }
        }
        let kept: Vec<usize> = (0..members.len())
            .filter(|&centre| members[centre] >= least_members)
            .collect();
        let mean =
            |(row, column): (usize, usize)| sums[[kept[row], column]] / members[kept[row]] as f32;
        Self::new(Array2::from_shape_fn((kept.len(), sums.ncols()), mean))
    }

    pub(super) fn rows(&self) -> &Array2<f32> {
        &self.rows
    }

    /// To each centre. `None` for a vector of another width.
    pub(super) fn squared_distances(&self, vector: &[f32]) -> Option<Array1<f32>> {
        let vector =
            Some(ArrayView1::from(vector)).filter(|vector| vector.len() == self.rows.ncols())?;
        let distances = &self.squared_norms - self.rows.dot(&vector) * 2.0 + vector.dot(&vector);
        // Rounding can take a distance of zero below it.
        Some(distances.mapv(|distance| distance.max(0.0)))
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::Centres;

    #[test]
    fn repeats_take_one_centre_and_a_lone_vector_can_be_left_out() {
        let vectors = array![[0.0], [0.0], [0.0], [10.0], [50.0], [12.0]];
        assert_eq!(
            Centres::find(&vectors, 3, 1).rows(),
            array![[0.0], [11.0], [50.0]]
        );
        let centres = Centres::find(&vectors, 1, 7);
        assert_eq!(centres.squared_distances(&[1.0]), Some(array![]));
        assert_eq!(centres.squared_distances(&[1.0, 2.0]), None);
    }
}
