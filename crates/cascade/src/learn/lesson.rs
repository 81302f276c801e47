//! All that is held in memory about one recurring question, for one API key.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_wire::decisions::Distribution;
use serde::{Deserialize, Serialize};

use super::evidence::Trial;
use super::head::{Head, Inputs};
use super::standing::Standing;
use super::subject::{DRAFTS, POOL, Subject};

/// A fit is due once the examples have grown by this share, within these bounds.
const GROWTH_FOR_A_FIT: f64 = 0.25;
const LEAST_NEWS_FOR_A_FIT: usize = 40;
const MOST_NEWS_FOR_A_FIT: usize = 1000;

pub(super) struct Lesson {
    pub(super) id: String,
    pub(super) scope: String,
    pub(super) kind: String,
    pub(super) title: String,
    pub(super) options: usize,
    state: Mutex<State>,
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
    pub(super) fn new(id: String, scope: &str, subject: &Subject, state: State) -> Self {
        Self::stored(id, scope.into(), subject.kind.into(), subject.title.clone(), subject.order.len(), state)
    }

    pub(super) fn stored(id: String, scope: String, kind: String, title: String, options: usize, state: State) -> Self {
        Self { id, scope, kind, title, options, state: Mutex::new(state) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Options that vary can have a threshold, but no head.
    pub(super) fn takes_heads(&self) -> bool {
        self.kind != POOL
    }

    /// The option that would be answered. A draft is never replaced by its opposite, so it is always the answer.
    pub(super) fn answer(&self, scores: &[f64]) -> usize {
        if self.kind == DRAFTS { 0 } else { Distribution::mode_of(scores) }
    }

    pub(super) fn trial(&self, scores: &[f64], label: usize) -> Trial {
        let answer = self.answer(scores);
        Trial { probability: scores[answer], is_right: answer == label }
    }
}

impl State {
    pub(super) fn skips_judge(&self) -> bool {
        self.encoder_suffices && self.has_encoder_head()
    }

    pub(super) fn has_encoder_head(&self) -> bool {
        self.head.as_ref().is_some_and(|head| head.inputs == Inputs::Sentence)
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
        self.has_new_evidence = true;
    }
}
