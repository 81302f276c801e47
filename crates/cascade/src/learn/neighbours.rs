//! Lets a head on the encoder favour the option whose examples are nearest. One weight vector for each option cannot
//! follow an option that is said in many unlike ways.

use ndarray::{Array1, Array2, Axis};

use super::clusters::Centres;

const MOST_CENTRES: usize = 4096;
const MOST_CENTRES_OF_AN_OPTION: usize = 64;

/// What an option's logit loses for a squared distance as large as the examples' variance.
const SHARPNESS: f32 = 5.0;

pub(super) struct Neighbours {
    pub(super) centres: Centres,
    /// The option of each centre.
    pub(super) owners: Vec<u32>,
    /// What a logit loses for each unit of squared distance.
    pub(super) slope: f32,
}

impl Neighbours {
    /// `rows` has one for each of `labels`. `None` if they are all alike.
    pub(super) fn of(rows: &Array2<f32>, labels: &[usize], options: usize) -> Option<Self> {
        let slope = Some(SHARPNESS / rows.var_axis(Axis(0), 0.0).sum())
            .filter(|slope| slope.is_finite())?;
        let most = (MOST_CENTRES / options).min(MOST_CENTRES_OF_AN_OPTION);
        let mut centres = Array2::zeros((0, rows.ncols()));
        let mut owners = Vec::new();
        for option in 0..options {
            let own: Vec<usize> = (0..labels.len())
                .filter(|&row| labels[row] == option)
                .collect();
            let found = Centres::find(&rows.select(Axis(0), &own), most, 1);
            centres.append(Axis(0), found.rows().view()).ok()?;
            owners.resize(centres.nrows(), option as u32);
        }
        Some(Self {
            centres: Centres::new(centres),
            owners,
            slope,
        })
    }

    /// What each option's logit loses. One that has no example counts as being as far as the farthest centre.
    pub(super) fn penalties(&self, vector: &[f32], options: usize) -> Option<Array1<f32>> {
        let distances = self.centres.squared_distances(vector)?;
        let farthest = distances.fold(0.0, |farthest: f32, &distance| farthest.max(distance));
        let mut nearest = Array1::from_elem(options, farthest);
        for (&owner, distance) in self.owners.iter().zip(distances) {
            let known = nearest.get_mut(owner as usize)?;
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
        let neighbours = Neighbours::of(&array![[-1.0], [0.0], [1.0]], &[0, 1, 0], 3).unwrap();
        for (vector, expected) in [
            (-1.0, [0.0, 1.0, 4.0]),
            (0.0, [1.0, 0.0, 1.0]),
            (1.0, [0.0, 1.0, 4.0]),
        ] {
            let distances = neighbours.penalties(&[vector], 3).unwrap() / neighbours.slope;
            assert_eq!(distances.to_vec(), expected);
        }
        assert!(Neighbours::of(&array![[1.0], [1.0]], &[0, 1], 2).is_none());
    }
}
