//! All that is held in memory about one recurring question, for one API key.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_wire::decisions::Distribution;
use serde::{Deserialize, Serialize};

use super::evidence::{MOST_PROMISED_ANSWERS, Trial};
use super::familiarity::Familiarity;
use super::head::{Head, Inputs};
use super::standing::Standing;
use super::subject::{DRAFTS, POOL};

/// A fit is due once the examples have grown by this share, within these bounds.
const GROWTH_FOR_A_FIT: f64 = 0.25;
const LEAST_NEWS_FOR_A_FIT: usize = 40;
const MOST_NEWS_FOR_A_FIT: usize = 1000;

pub(super) struct Lesson {
    pub(super) id: String,
    pub(super) about: About,
    state: Mutex<State>,
}

/// What never changes in a lesson.
pub(super) struct About {
    pub(super) scope: String,
    /// The fingerprint of the judge and the encoder. It is empty for a lesson from before there were any.
    pub(super) models: String,
    pub(super) kind: String,
    pub(super) title: String,
    pub(super) options: usize,
}

/// What is not skipped is stored as JSON, so its names are part of the file's format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct State {
    pub(super) standing: Standing,
    /// Counts the withdrawals of a certificate. Examples from before the last are void.
    pub(super) epoch: u32,
    /// The head in force. Zero is the judge alone.
    pub(super) version: u32,
    pub(super) latest_version: u32,
    pub(super) is_pinned: bool,
    pub(super) encoder_suffices: bool,
    /// The examples outside the sample: all of this epoch, and those since the last fit.
    pub(super) taught: usize,
    pub(super) news: usize,
    /// Seconds since the Unix epoch.
    pub(super) last_used: i64,
    #[serde(skip)]
    pub(super) head: Option<Arc<Head>>,
    /// It is renewed and stored with the evidence.
    #[serde(skip)]
    pub(super) familiarity: Option<Arc<Familiarity>>,
    /// Changes with whatever makes a study that is under way out of date.
    #[serde(skip)]
    pub(super) revision: u64,
    #[serde(skip)]
    pub(super) is_queued: bool,
    #[serde(skip)]
    pub(super) is_forgotten: bool,
    /// The evidence has changed since it was stored.
    #[serde(skip)]
    pub(super) has_new_evidence: bool,
    /// The head in force has yet to be stored, and was fitted on so many examples.
    #[serde(skip)]
    pub(super) new_head: Option<usize>,
}

impl Lesson {
    pub(super) fn new(id: String, about: About, state: State) -> Self {
        Self {
            id,
            about,
            state: Mutex::new(state),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether it has yet to get a head of its own, and has had fewer decisions than `other`.
    pub(super) fn is_behind(&self, other: &Self) -> bool {
        let others = other.state().standing.decisions;
        let own = self.state();
        own.latest_version == 0
            && own.epoch == 0
            && !own.is_pinned
            && own.standing.decisions < others
    }

    /// Options that vary can have a threshold, but no head.
    pub(super) fn takes_heads(&self) -> bool {
        self.about.kind != POOL
    }

    /// How many answers have a promise of their own. Pooled options mean something else each time, and only one of a
    /// draft's two verdicts is ever given locally.
    pub(super) fn promised_answers(&self) -> usize {
        let About { kind, options, .. } = &self.about;
        if *options <= MOST_PROMISED_ANSWERS && kind != POOL && kind != DRAFTS {
            *options
        } else {
            0
        }
    }

    /// The option that would be answered. A draft is never replaced by its opposite, so it is always the answer.
    pub(super) fn answer(&self, scores: &[f64]) -> usize {
        if self.about.kind == DRAFTS {
            0
        } else {
            Distribution::mode_of(scores)
        }
    }

    pub(super) fn trial(&self, scores: &[f64], label: usize) -> Trial {
        let answer = self.answer(scores);
        Trial {
            probability: scores[answer],
            answer,
            label,
        }
    }
}

impl State {
    pub(super) fn has_learned_anything(&self) -> bool {
        self.version > 0 || self.standing.evidence.overall.count > 0
    }

    pub(super) fn skips_judge(&self) -> bool {
        self.encoder_suffices && self.has_encoder_head()
    }

    pub(super) fn has_encoder_head(&self) -> bool {
        self.head
            .as_ref()
            .is_some_and(|head| head.inputs == Inputs::Sentence)
    }

    pub(super) fn is_fit_due(&self) -> bool {
        let wanted = (self.taught - self.news) as f64 * GROWTH_FOR_A_FIT;
        self.news >= (wanted as usize).clamp(LEAST_NEWS_FOR_A_FIT, MOST_NEWS_FOR_A_FIT)
    }

    pub(super) fn count_example(&mut self) {
        self.taught += 1;
        self.news += 1;
    }

    /// After a withdrawal. The head stays, until one that is fitted on new examples does better.
    pub(super) fn begin_epoch(&mut self) {
        self.epoch += 1;
        self.revision += 1;
        (self.taught, self.news) = (0, 0);
        self.encoder_suffices = false;
        self.familiarity = None;
        self.has_new_evidence = true;
    }
}
