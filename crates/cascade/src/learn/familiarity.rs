//! Tells whether a state is like those that a question has had. A certificate says nothing of any other.

use ndarray::Array2;

use super::clusters::Centres;
use super::contest::{Example, Role};
use super::head::{Features, Inputs};

const MOST_CENTRES: usize = 128;
const EXAMPLES_FOR_A_CENTRE: usize = 8;

/// So that one odd state does not make its like familiar.
const LEAST_MEMBERS: usize = 2;

/// The share of a question's usual traffic that may count as unfamiliar.
const ODD_SHARE: f64 = 0.01;

/// Keeps a state that differs from a familiar one only by rounding on the same side.
const SLACK: f32 = 1.02;

pub(super) struct Familiarity {
    /// Which vector it compares: the encoder's, or where there is none the judge's hidden state.
    pub(super) inputs: Inputs,
    pub(super) centres: Centres,
    /// The squared distance from the nearest centre, up to which a state is familiar.
    pub(super) reach: f32,
    /// Whether it is usual for a state to be longer than the encoder reads.
    pub(super) knows_cut_states: bool,
}

fn vector(inputs: Inputs, features: &Features) -> &[f32] {
    if inputs == Inputs::Sentence {
        &features.sentence
    } else {
        &features.hidden
    }
}

impl Familiarity {
    /// `examples` are those that the scorer gets right, newest first. `None` if too few have a vector.
    pub(super) fn of(examples: &[&Example]) -> Option<Self> {
        let has_sentence = examples
            .iter()
            .any(|example| !example.features.sentence.is_empty());
        let inputs = if has_sentence {
            Inputs::Sentence
        } else {
            Inputs::Hidden
        };
        let width = examples
            .iter()
            .map(|example| vector(inputs, &example.features).len())
            .find(|&len| len > 0)?;

        // The reach is measured on half of the sample, since the other examples are the ones that were in doubt.
        let mut seen = Vec::new();
        let mut held_out = Vec::new();
        let mut sampled = 0_usize;
        for example in examples
            .iter()
            .filter(|example| vector(inputs, &example.features).len() == width)
        {
            sampled += usize::from(example.role == Role::Sample);
            if example.role == Role::Sample && sampled.is_multiple_of(2) {
                held_out.push(&example.features);
            } else {
                seen.push(vector(inputs, &example.features));
            }
        }
        let vectors = Array2::from_shape_fn((seen.len(), width), |(row, column)| seen[row][column]);
        let most = seen.len().div_ceil(EXAMPLES_FOR_A_CENTRE).min(MOST_CENTRES);
        let centres = Centres::find(&vectors, most, LEAST_MEMBERS);

        let mut distances: Vec<f32> = held_out
            .iter()
            .filter_map(|features| nearest(&centres, vector(inputs, features)))
            .collect();
        distances.sort_by(|a, b| b.total_cmp(a));
        let odd = (ODD_SHARE * distances.len() as f64) as usize;
        let reach = SLACK * distances.get(odd)?;
        let knows_cut_states = held_out.iter().filter(|features| features.is_cut).count() > odd;
        Some(Self {
            inputs,
            centres,
            reach,
            knows_cut_states,
        })
    }

    pub(super) fn knows(&self, features: &Features) -> bool {
        let distance = nearest(&self.centres, vector(self.inputs, features));
        distance.is_some_and(|distance| distance <= self.reach)
            && (self.knows_cut_states || !features.is_cut)
    }
}

fn nearest(centres: &Centres, vector: &[f32]) -> Option<f32> {
    centres
        .squared_distances(vector)?
        .into_iter()
        .reduce(f32::min)
}

#[cfg(test)]
mod tests {
    use super::{Example, Familiarity, Features, Role};

    /// Near one of two points.
    fn usual(rng: &mut fastrand::Rng) -> Vec<f32> {
        vec![
            if rng.bool() { 10.0 } else { -10.0 } + rng.f32(),
            rng.f32(),
            rng.f32(),
        ]
    }

    fn familiarity(features: impl Fn(Vec<f32>) -> Features) -> Familiarity {
        let mut rng = fastrand::Rng::with_seed(0);
        let example = |_| Example {
            role: Role::Sample,
            label: 0,
            features: features(usual(&mut rng)),
        };
        let examples: Vec<Example> = (0..1000).map(example).collect();
        Familiarity::of(&examples.iter().collect::<Vec<_>>()).unwrap()
    }

    fn encoded(sentence: Vec<f32>) -> Features {
        Features {
            sentence,
            ..Features::default()
        }
    }

    #[test]
    fn usual_states_are_known_and_one_between_them_is_not() {
        let judged = |hidden| Features {
            hidden,
            ..Features::default()
        };
        for features in [encoded, judged] {
            let familiarity = familiarity(features);
            let mut rng = fastrand::Rng::with_seed(1);
            let known = (0..1000)
                .filter(|_| familiarity.knows(&features(usual(&mut rng))))
                .count();
            assert!(known >= 970, "{known}");
            assert!(!familiarity.knows(&features(vec![0.5; 3])));
            assert!(!familiarity.knows(&Features::default()));
        }
    }

    #[test]
    fn a_state_that_the_encoder_cannot_read_to_its_end_is_known_only_where_that_is_usual() {
        let cut = |sentence| Features {
            is_cut: true,
            ..encoded(sentence)
        };
        let state = cut(vec![10.5, 0.5, 0.5]);
        assert_eq!(
            [
                familiarity(encoded).knows(&state),
                familiarity(cut).knows(&state)
            ],
            [false, true]
        );
    }
}
