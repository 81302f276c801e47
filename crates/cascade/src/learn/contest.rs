//! Fits a head on each kind of input, and picks among them and the scorer in force by examples that none has seen.

use std::sync::Arc;

use ndarray::Array2;

use super::head::{self, Features, Head, Inputs, LEAST_PROBABILITY};
use super::neighbours::Neighbours;

/// The weak one suits inputs that tell the options apart, and the strong one those that hardly do.
const PENALTIES: [f32; 2] = [0.03, 1.0];

const LEAST_TO_FIT: usize = 30;
const LEAST_TO_CHECK: usize = 10;

/// The standard errors by which the encoder must lead before the judge is read no more.
const CLEAR_LEAD: f64 = 3.0;

/// What an example is for. It is drawn by lot before the decision is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Certifying. No head is fitted on it or chosen by it.
    Sample,
    /// Choosing among heads.
    Check,
    Fit,
}

pub(super) struct Example {
    pub(super) role: Role,
    pub(super) label: usize,
    pub(super) features: Features,
}

pub(super) struct Outcome {
    /// A new head that did better than the scorer in force, and how many examples it was fitted on.
    pub(super) winner: Option<(Head, usize)>,
    pub(super) needs_judge: bool,
}

/// A scorer's log losses.
struct Losses {
    /// `None` for an example that it cannot score.
    each: Vec<Option<f64>>,
    of_a_guess: f64,
}

impl Role {
    pub(super) const ALL: [Self; 3] = [Self::Sample, Self::Check, Self::Fit];

    /// The file depends on these.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sample => "sample",
            Self::Check => "check",
            Self::Fit => "fit",
        }
    }
}

impl Losses {
    fn of(head: Option<&Head>, examples: &[Example], roles: &[Role], options: usize) -> Self {
        let loss = |example: &Example| {
            Some(
                -head::score(head, &example.features)?
                    .get(example.label)?
                    .max(LEAST_PROBABILITY)
                    .ln(),
            )
        };
        let each = examples
            .iter()
            .filter(|example| roles.contains(&example.role))
            .map(loss)
            .collect();
        Self {
            each,
            of_a_guess: (options as f64).ln(),
        }
    }

    /// In standard errors, on the examples that both can score. A guess stands in for a rival that can score too few, as
    /// when the states are too long for the judge. `None` if this one can score too few.
    fn lead_over(&self, rival: &Self) -> Option<f64> {
        let paired = self
            .each
            .iter()
            .zip(&rival.each)
            .filter_map(|(own, rivals)| Some((*rivals)? - (*own)?));
        lead(paired.collect()).or_else(|| {
            lead(
                self.each
                    .iter()
                    .flatten()
                    .map(|own| self.of_a_guess - own)
                    .collect(),
            )
        })
    }
}

fn lead(gains: Vec<f64>) -> Option<f64> {
    let count = gains.len() as f64;
    let mean = gains.iter().sum::<f64>() / count;
    let variance = gains.iter().map(|gain| (gain - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (gains.len() >= LEAST_TO_CHECK).then(|| mean / (variance / count).sqrt().max(f64::MIN_POSITIVE))
}

/// `examples` are newest first, with labels below `options`. Without `needs_judge`, only the encoder takes part.
pub(super) fn hold(
    examples: &[Example],
    options: usize,
    champion: Option<&Head>,
    needs_judge: bool,
) -> Outcome {
    let entrants = Inputs::ALL
        .into_iter()
        .filter(|&inputs| needs_judge || inputs == Inputs::Sentence);
    let mut heads: Vec<(Head, usize)> = entrants
        .flat_map(|inputs| fit(inputs, examples, options))
        .collect();
    let losses = |head, roles| Losses::of(head, examples, roles, options);

    let (mut winner, mut best) = (None, losses(champion, &[Role::Check]));
    for (index, (head, _)) in heads.iter().enumerate() {
        let own = losses(Some(head), &[Role::Check]);
        if own.lead_over(&best) > Some(0.0) {
            (winner, best) = (Some(index), own);
        }
    }
    // To stop reading the judge changes no score, so this may use the sample. It alone still grows when nothing escalates.
    let held_out = &[Role::Check, Role::Sample];
    let is_encoders = |head: &&Head| head.inputs == Inputs::Sentence;
    let encoders = winner
        .map(|index| &heads[index].0)
        .or(champion)
        .filter(is_encoders)
        .map(|head| losses(Some(head), held_out));
    let rivals = || {
        heads
            .iter()
            .map(|(head, _)| head)
            .filter(|head| !is_encoders(head))
            .map(Some)
            .chain([None])
    };
    let is_clear = !heads.is_empty()
        && encoders.is_some_and(|own| {
            rivals().all(|rival| own.lead_over(&losses(rival, held_out)) > Some(CLEAR_LEAD))
        });
    Outcome {
        needs_judge: needs_judge && !is_clear,
        winner: winner.map(|index| heads.swap_remove(index)),
    }
}

fn fit(inputs: Inputs, examples: &[Example], options: usize) -> Vec<(Head, usize)> {
    let usable = examples.iter().filter(|example| example.role == Role::Fit);
    let mut rows: Vec<(Vec<f32>, usize)> = usable
        .filter_map(|example| Some((inputs.of(&example.features)?, example.label)))
        .collect();
    // Rows of another width can come only from a damaged file.
    let width = rows.first().map_or(0, |(newest, _)| newest.len());
    rows.retain(|(row, _)| row.len() == width);
    if rows.len() < LEAST_TO_FIT {
        return Vec::new();
    }
    let matrix = Array2::from_shape_fn((rows.len(), width), |(row, column)| rows[row].0[column]);
    let labels: Vec<usize> = rows.into_iter().map(|(_, label)| label).collect();
    let mut heads =
        Vec::from(PENALTIES.map(|penalty| Head::fit(inputs, &matrix, &labels, options, penalty)));
    if inputs == Inputs::Sentence
        && let Some(neighbours) = Neighbours::of(&matrix, &labels, options).map(Arc::new)
    {
        let with_neighbours: Vec<Head> = heads
            .iter()
            .map(|head| head.beside(Arc::clone(&neighbours)))
            .collect();
        heads.extend(with_neighbours);
    }
    heads.into_iter().map(|head| (head, labels.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::{Example, Features, Inputs, Role, hold};

    /// Of two options. The label shows in the inputs that are named, and the rest is noise.
    fn examples(telling: &[Inputs]) -> Vec<Example> {
        let mut rng = fastrand::Rng::with_seed(1);
        let example = |n: usize| {
            let label = rng.usize(..2);
            let mut draw = |inputs| {
                rng.f32()
                    + if telling.contains(&inputs) {
                        label as f32
                    } else {
                        0.5
                    }
            };
            let (sentence, hidden, second) = (
                draw(Inputs::Sentence),
                draw(Inputs::Hidden),
                draw(Inputs::Labels) / 2.0,
            );
            let judged = vec![f64::from(1.0 - second), f64::from(second)];
            let role = if n.is_multiple_of(4) {
                Role::Check
            } else {
                Role::Fit
            };
            let features = Features {
                judged,
                hidden: vec![hidden],
                sentence: vec![sentence],
                is_cut: false,
            };
            Example {
                role,
                label,
                features,
            }
        };
        (0..400).map(example).collect()
    }

    #[test]
    fn the_inputs_that_tell_win_and_the_judge_is_dropped_only_for_a_clear_lead() {
        let outcome = |telling: &[Inputs]| {
            let outcome = hold(&examples(telling), 2, None, true);
            (outcome.winner.unwrap().0.inputs, outcome.needs_judge)
        };
        assert_eq!(outcome(&[Inputs::Sentence]), (Inputs::Sentence, false));
        assert_eq!(outcome(&[Inputs::Hidden]), (Inputs::Hidden, true));
        assert!(outcome(&[Inputs::Sentence, Inputs::Hidden]).1);
    }

    #[test]
    fn the_encoder_wins_where_the_judge_can_take_no_state() {
        let mut examples = examples(&[Inputs::Sentence]);
        examples.iter_mut().for_each(|example| {
            (example.features.judged, example.features.hidden) = Default::default()
        });
        assert!(!hold(&examples, 2, None, true).needs_judge);
    }

    #[test]
    fn the_sample_can_show_that_the_judge_is_not_needed_but_chooses_no_head() {
        let mut examples = examples(&[Inputs::Sentence]);
        let (champion, _) = hold(&examples, 2, None, true).winner.unwrap();
        examples
            .iter_mut()
            .filter(|example| example.role == Role::Check)
            .for_each(|example| example.role = Role::Sample);
        assert!(
            !hold(&examples, 2, Some(&champion), true).needs_judge
                && hold(&examples, 2, None, true).winner.is_none()
        );
    }

    #[test]
    fn a_head_that_does_no_better_replaces_none() {
        let mut examples = examples(&[Inputs::Sentence]);
        let (champion, _) = hold(&examples, 2, None, true).winner.unwrap();
        examples
            .iter_mut()
            .filter(|example| example.role == Role::Fit)
            .step_by(3)
            .for_each(|example| example.label ^= 1);
        assert!(hold(&examples, 2, Some(&champion), true).winner.is_none());
    }
}
