//! What the learner knows of one decision: its features, its label and its split.

use super::models::StateEmbedding;
use crate::judge::Judgement;

/// This share of the decisions outside the certification sample is used for validation.
const VALIDATION_SHARE: f64 = 0.15;

/// A feature that was not computed is empty.
#[derive(Clone, Default)]
pub(crate) struct Features {
    /// The judge's probability for each option.
    pub(crate) judge_probabilities: Vec<f64>,
    /// The judge's last hidden state.
    pub(crate) hidden: Vec<f32>,
    /// The encoder's embedding of the state.
    pub(crate) embedding: Vec<f32>,
    /// The state goes on past what the encoder has read.
    pub(crate) is_truncated: bool,
}

impl Features {
    pub(crate) fn from_judgement(judgement: &Judgement) -> Self {
        Self {
            judge_probabilities: judgement.distribution.probabilities().to_vec(),
            hidden: judgement.hidden.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn set_embedding(&mut self, embedding: &StateEmbedding) {
        self.embedding.clone_from(&embedding.vector);
        self.is_truncated = embedding.is_truncated;
    }
}

/// What an example is used for. This is drawn at random before the decision is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Split {
    /// These examples certify thresholds, so no head is trained on them or selected by them.
    Certification,
    /// These examples select among heads.
    Validation,
    Training,
}

impl Split {
    pub(super) const ALL: [Self; 3] = [Self::Certification, Self::Validation, Self::Training];

    /// The split of a decision outside the certification sample. `draw` is uniform from 0 to 1.
    pub(super) fn training_or_validation(draw: f64) -> Self {
        if draw < VALIDATION_SHARE {
            Self::Validation
        } else {
            Self::Training
        }
    }

    /// These names are stored, in the column `role`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Certification => "sample",
            Self::Validation => "check",
            Self::Training => "fit",
        }
    }
}

pub(super) struct Example {
    pub(super) split: Split,
    pub(super) label: usize,
    pub(super) features: Features,
}
