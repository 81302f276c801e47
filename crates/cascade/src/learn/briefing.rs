//! One decision's dealings with its lesson: what it is told beforehand, and what it teaches afterwards.

use std::sync::Arc;

use reflexd_wire::decisions::Distribution;
use tokio::sync::OwnedSemaphorePermit;

use super::Learner;
use super::contest::Role;
use super::evidence::Evidence;
use super::familiarity::Familiarity;
use super::head::{self, Features, Head};
use super::lesson::Lesson;
use super::store::{self, Specimen};
use super::subject::Subject;
use crate::gate::Bar;
use crate::ledger::Entry;

/// Of the decisions outside the sample.
const CHECKED_SHARE: f64 = 0.15;

/// Under a tighter budget, even a question that is new gets no fixed threshold.
const LEAST_LOSS_ON_TRUST: f64 = 0.02;

pub(crate) struct Briefing {
    learner: Arc<Learner>,
    lesson: Arc<Lesson>,
    subject: Subject,
    head: Option<Arc<Head>>,
    epoch: u32,
    role: Role,
    max_loss: Option<f64>,
    has_recurred: bool,
    is_one_off: bool,
    evidence: Arc<Evidence>,
    familiarity: Option<Arc<Familiarity>>,
    pub(crate) needs_judge: bool,
    pub(crate) needs_encoder: bool,
    features: Features,
    /// In the subject's order.
    scores: Option<Vec<f64>>,
    /// Room for its audit. It is taken before the decision, so that a busy time cannot cost the sample its kept answers alone.
    _audit: Option<OwnedSemaphorePermit>,
}

/// A decision that is stored, and has yet to get its label.
pub(crate) struct Pupil {
    briefing: Briefing,
    decision: String,
    was_kept: bool,
}

pub(super) fn role_outside_the_sample(lot: f64) -> Role {
    if lot < CHECKED_SHARE {
        Role::Check
    } else {
        Role::Fit
    }
}

impl Briefing {
    /// `max_loss` is given where a threshold is to be certified.
    pub(super) fn new(
        learner: &Arc<Learner>,
        lesson: Arc<Lesson>,
        subject: Subject,
        max_loss: Option<f64>,
    ) -> Self {
        let is_one_off = max_loss.is_some() && learner.is_one_off(&lesson, &subject);
        let state = lesson.state();
        let is_drawn =
            max_loss.is_some_and(|max_loss| fastrand::f64() < state.standing.sample_rate(max_loss));
        let permit = is_drawn
            .then(|| Arc::clone(&learner.audits).try_acquire_owned().ok())
            .flatten();
        let (head, epoch) = (state.head.clone(), state.epoch);
        let has_recurred = state.standing.has_recurred();
        let evidence = Arc::clone(&state.standing.evidence);
        let familiarity = state.familiarity.clone();
        let needs_judge = !(state.skips_judge() && learner.models.encoder.is_some());
        // Most questions are never asked again.
        let needs_encoder = lesson.takes_heads() && has_recurred;
        drop(state);
        let role = if permit.is_some() {
            Role::Sample
        } else {
            role_outside_the_sample(fastrand::f64())
        };
        let (learner, features) = (Arc::clone(learner), Features::default());
        Self {
            learner,
            lesson,
            subject,
            head,
            epoch,
            role,
            max_loss,
            has_recurred,
            is_one_off,
            evidence,
            familiarity,
            needs_judge,
            needs_encoder,
            features,
            scores: None,
            _audit: permit,
        }
    }

    /// Tells the ledger which lesson a decision belongs to.
    pub(crate) fn label(&self, entry: &mut Entry) {
        if self.has_recurred {
            (entry.head, entry.max_loss) = (self.lesson.id.clone(), self.max_loss);
        }
    }

    /// Takes and returns options in the client's order. Returns a head's answer, if one is in force and can give it.
    pub(crate) fn score(&mut self, features: Features) -> Option<Distribution> {
        self.features = self.subject.sorted(features);
        self.scores = head::score(self.head.as_deref(), &self.features);
        let scores = self.scores.as_ref().filter(|_| self.head.is_some())?;
        let mut weights = vec![0.0; scores.len()];
        self.subject
            .order
            .iter()
            .zip(scores)
            .for_each(|(&option, &score)| weights[option] = score);
        Distribution::from_weights(weights)
    }

    /// Once it has scored. `None` where a fixed threshold applies, as to a question that may never come back.
    pub(crate) fn bar(&self) -> Option<Bar> {
        let max_loss = self
            .max_loss
            .filter(|&max_loss| !self.is_one_off || max_loss < LEAST_LOSS_ON_TRUST)?;
        // A certificate is for its own scorer, and no other.
        let answer = self
            .scores
            .as_ref()
            .map(|scores| self.lesson.answer(scores));
        let is_familiar = || {
            self.familiarity
                .as_ref()
                .is_some_and(|known| known.knows(&self.features))
        };
        Some(
            match answer.and_then(|answer| self.evidence.threshold(max_loss, answer)) {
                Some(threshold) if is_familiar() => Bar::Certified(threshold),
                Some(_) => Bar::Unfamiliar,
                None => Bar::Unproven,
            },
        )
    }

    /// The probability that the bar applies to, to the last bit as it was in the sample.
    pub(crate) fn probability(&self) -> Option<f64> {
        self.scores
            .as_ref()
            .map(|scores| scores[self.lesson.answer(scores)])
    }

    /// Stores the decision, so that a label can find it.
    pub(crate) fn enrol(mut self, decision: &str, was_kept: bool) -> Pupil {
        let (features, marks) = (
            std::mem::take(&mut self.features),
            std::mem::take(&mut self.subject.marks),
        );
        let specimen = Specimen {
            decision: decision.into(),
            epoch: self.epoch,
            role: self.role,
            label: None,
            marks,
            features,
        };
        let id = self.lesson.id.clone();
        drop(
            self.learner
                .write(&self.lesson, move |open| store::add(open, &id, &specimen)),
        );
        Pupil {
            briefing: self,
            decision: decision.into(),
            was_kept,
        }
    }
}

impl Subject {
    pub(super) fn sorted(&self, features: Features) -> Features {
        let judged = self
            .order
            .iter()
            .filter_map(|&option| features.judged.get(option).copied())
            .collect();
        Features { judged, ..features }
    }

    /// The place of one of the client's options.
    pub(super) fn label(&self, option: usize) -> Option<usize> {
        self.order.iter().position(|&each| each == option)
    }
}

impl Pupil {
    /// Whether it needs the teacher's answer even if it was kept.
    pub(crate) fn is_sampled(&self) -> bool {
        self.briefing.role == Role::Sample
    }

    /// Takes the teacher's answer, as the client's index of the option. For one of the sample, returns whether it was lost.
    pub(crate) fn teach(self, option: usize) -> Option<bool> {
        let Self {
            briefing:
                Briefing {
                    learner,
                    lesson,
                    subject,
                    epoch,
                    role,
                    max_loss,
                    scores,
                    ..
                },
            decision,
            was_kept,
        } = self;
        let mut state = lesson.state();
        let label = subject.label(option).filter(|_| state.epoch == epoch)?;
        let trial = scores.map(|scores| lesson.trial(&scores, label));
        let was_lost = was_kept && trial.is_some_and(|trial| !trial.is_right());
        match max_loss.filter(|_| role == Role::Sample) {
            Some(max_loss) => {
                if state.standing.observe(max_loss, was_kept, trial) {
                    state.begin_epoch();
                    tracing::warn!(
                        "audits show that {} has drifted, so it escalates until it is certified anew",
                        lesson.id
                    );
                }
            }
            None => state.count_example(),
        }
        let is_due = state.standing.is_look_due() || state.is_fit_due();
        drop(state);
        drop(learner.write(&lesson, move |open| store::teach(open, &decision, label)));
        if is_due {
            learner.queue_study(&lesson);
        }
        (role == Role::Sample).then_some(was_lost)
    }
}
