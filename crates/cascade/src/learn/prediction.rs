//! The learner's part in one decision: it scores the decision, gives its threshold, stores it, and
//! later takes its label.

use std::sync::Arc;

use reflexd_wire::decisions::{Distribution, Question, QuestionKind};
use tokio::sync::OwnedSemaphorePermit;

use super::evidence::{Evidence, Trial};
use super::example::{Features, Split};
use super::head::{self, Head};
use super::ood::OodDetector;
use super::signature::{Signature, VERDICTS};
use super::store::examples::ExampleRow;
use super::task::Task;
use super::{Learner, LearningContext, store};
use crate::ledger::{Comparison, Entry};
use crate::threshold::Threshold;

/// Until a choice has come this often with the same options, it is pooled with all the choices
/// that have its instructions.
const DECISIONS_TO_LEAVE_THE_POOL: u64 = 16;

/// Under a tighter budget than this, even a question that is new gets no fixed threshold.
const MIN_LOSS_FOR_A_FIXED_THRESHOLD: f64 = 0.02;

/// A prediction holds a snapshot of its task, so that its head and its certificate belong together
/// whatever training does meanwhile.
pub(crate) struct Prediction {
    learner: Arc<Learner>,
    task: Arc<Task>,
    signature: Signature,
    head: Option<Arc<Head>>,
    epoch: u32,
    split: Split,
    max_loss: Option<f64>,
    has_recurred: bool,
    is_one_off: bool,
    evidence: Arc<Evidence>,
    ood_detector: Option<Arc<OodDetector>>,
    pub(crate) needs_judge: bool,
    pub(crate) needs_encoder: bool,
    features: Features,
    /// The probability of each option, in the signature's order.
    scores: Option<Vec<f64>>,
    /// Room for the audit is taken before the decision is made. Otherwise a busy time would drop
    /// only kept answers from the sample, and bias it.
    _audit_permit: Option<OwnedSemaphorePermit>,
}

/// A decision that is stored, and has yet to get its label.
pub(crate) struct PendingLabel {
    prediction: Prediction,
    decision: String,
    /// Whether the answer passed its own threshold, which is what its certificate is about.
    was_kept: bool,
    /// Whether the client got it too.
    pub(crate) was_given: bool,
    /// Whether the label is learned from, and not only compared.
    teaches: bool,
}

impl Learner {
    pub(crate) fn begin_question(
        self: &Arc<Self>,
        context: LearningContext<'_>,
        question: &Question,
    ) -> Prediction {
        self.begin(context, question, |signature| signature)
    }

    /// Begins one field of a turn's answer. `setting` is what else the answer may depend on.
    pub(crate) fn begin_field(
        self: &Arc<Self>,
        context: LearningContext<'_>,
        question: &Question,
        setting: &str,
    ) -> Prediction {
        // An app that puts its data into the system text asks a new question each time, and a
        // fixed threshold would leave all its turns without a guarantee.
        Prediction {
            is_one_off: false,
            ..self.begin(context, question, |signature| signature.within(setting))
        }
    }

    fn begin(
        self: &Arc<Self>,
        context: LearningContext<'_>,
        question: &Question,
        narrow: impl Fn(Signature) -> Signature,
    ) -> Prediction {
        let mut signature = narrow(self.models.signature(question));
        let mut task = self.count_decision(context, &signature);
        let decisions = task.state().certificate.decisions;
        if question.kind == QuestionKind::Choice && decisions < DECISIONS_TO_LEAVE_THE_POOL {
            signature = narrow(signature.pooled(question));
            task = self.count_decision(context, &signature);
        } else if task.state().certificate.has_recurred() {
            let in_order = signature
                .order
                .iter()
                .map(|&option| &question.options[option]);
            self.note_option_names(&task, in_order.map(|option| option.name.as_str()));
        }
        Prediction::new(self, task, signature, context)
    }

    pub(crate) fn begin_draft(
        self: &Arc<Self>,
        context: LearningContext<'_>,
        drafter: &str,
    ) -> Prediction {
        let signature = Signature::of_drafts(drafter, &self.models.drafter);
        let task = self.count_decision(context, &signature);
        self.note_option_names(&task, VERDICTS.into_iter());
        Prediction::new(self, task, signature, context)
    }
}

impl Prediction {
    fn new(
        learner: &Arc<Learner>,
        task: Arc<Task>,
        signature: Signature,
        context: LearningContext<'_>,
    ) -> Self {
        let max_loss = context.max_loss;
        let is_one_off = max_loss.is_some() && learner.is_one_off(&task, &signature);
        let state = task.state();
        let certificate = &state.certificate;

        let mut audit_permit = None;
        if let Some(max_loss) = max_loss
            && context.draw < certificate.sample_rate(max_loss)
        {
            audit_permit = Arc::clone(&learner.audit_permits).try_acquire_owned().ok();
        }
        let split = match audit_permit {
            Some(_) => Split::Certification,
            None => Split::training_or_validation(fastrand::f64()),
        };

        Self {
            learner: Arc::clone(learner),
            task: Arc::clone(&task),
            signature,
            head: state.head.clone(),
            epoch: state.epoch,
            split,
            max_loss,
            has_recurred: certificate.has_recurred(),
            is_one_off,
            evidence: Arc::clone(&certificate.evidence),
            ood_detector: state.ood_detector.clone(),
            needs_judge: !state.skips_judge() || learner.models.encoder.is_none(),
            // Most questions are never asked again, so a new one is not worth encoding.
            needs_encoder: task.can_have_head() && certificate.has_recurred(),
            features: Features::default(),
            scores: None,
            _audit_permit: audit_permit,
        }
    }

    /// Notes in the ledger's entry which task the decision belongs to.
    pub(crate) fn annotate(&self, entry: &mut Entry) {
        if self.has_recurred {
            entry.head = self.task.id.clone();
            entry.max_loss = self.max_loss;
        }
    }

    /// Returns the head's answer, if the task has a head and it can give one. The options of the
    /// features and of the answer are in the client's order.
    pub(crate) fn score(&mut self, features: Features) -> Option<Distribution> {
        self.features = self.signature.reorder(features);
        self.scores = head::score(self.head.as_deref(), &self.features);
        // Without a head, the scores are the judge's own answer, which the caller already has.
        let scores = match &self.scores {
            Some(scores) if self.head.is_some() => scores,
            _ => return None,
        };

        let mut weights = vec![0.0; self.signature.order.len()];
        for (&option, &score) in self.signature.order.iter().zip(scores) {
            weights[option] = score;
        }
        Distribution::from_weights(weights)
    }

    /// Call this after [`Self::score`]. It returns `None` where a fixed threshold applies, as it
    /// does to a question that may never come back.
    pub(crate) fn threshold(&self, max_loss: f64) -> Option<Threshold> {
        if self.is_one_off && max_loss >= MIN_LOSS_FOR_A_FIXED_THRESHOLD {
            return None;
        }

        // A certificate covers only the answers of its own scorer.
        let Some(scores) = &self.scores else {
            return Some(Threshold::Uncertified);
        };
        let Some(threshold) = self.evidence.threshold(max_loss, self.task.answer(scores)) else {
            return Some(Threshold::Uncertified);
        };
        match &self.ood_detector {
            Some(detector) if detector.accepts(&self.features) => {
                Some(Threshold::Certified(threshold))
            }
            _ => Some(Threshold::OutOfDistribution),
        }
    }

    /// The chance that a decision would be drawn for the sample now, under this budget.
    pub(crate) fn audit_rate(&self, max_loss: f64) -> f64 {
        self.task.state().certificate.sample_rate(max_loss)
    }

    /// The probability that the threshold applies to, with the same bits as in an evaluation.
    pub(crate) fn probability(&self) -> Option<f64> {
        let scores = self.scores.as_ref()?;
        Some(scores[self.task.answer(scores)])
    }

    /// Stores the decision under its id, so that a label can find it.
    pub(crate) fn store(mut self, decision: &str, was_kept: bool) -> PendingLabel {
        let row = ExampleRow {
            decision: decision.into(),
            epoch: self.epoch,
            split: self.split,
            label: None,
            option_hashes: std::mem::take(&mut self.signature.option_hashes),
            features: std::mem::take(&mut self.features),
        };
        let task_id = self.task.id.clone();
        store::save_with(&self.learner.database, &self.task, move |connection| {
            store::examples::insert(connection, &task_id, &row)
        });
        PendingLabel {
            prediction: self,
            decision: decision.into(),
            was_kept,
            was_given: was_kept,
            teaches: true,
        }
    }
}

impl PendingLabel {
    /// A sampled decision needs the teacher's answer even if it was kept.
    pub(crate) fn is_sampled(&self) -> bool {
        self.prediction.split == Split::Certification
    }

    /// Whether the teacher would hear of this decision outside shadow.
    pub(crate) fn would_reach_teacher(&self) -> bool {
        !self.was_kept || self.is_sampled()
    }

    /// In shadow every decision gets a label. To learn only from those that the real policy would
    /// have paid for makes the heads, and so the forecasts, the ones that it would have had.
    pub(crate) fn put_in_shadow(&mut self, would_reach_teacher: bool) {
        self.was_given = false;
        self.teaches = would_reach_teacher;
    }

    /// A kept answer counts as right, and as outside the sample, until its audit or feedback comes.
    pub(crate) fn comparison_for_feedback(&self) -> Option<Comparison> {
        if !self.was_given {
            return None;
        }
        let task = &self.prediction.task;
        let scores = self.prediction.scores.as_ref()?;
        let trial = task.trial(scores, task.answer(scores));
        Some(Comparison {
            is_sampled: false,
            ..self.comparison(trial)
        })
    }

    fn comparison(&self, trial: Trial) -> Comparison {
        Comparison {
            answer: trial.answer,
            label: trial.label,
            probability: trial.probability,
            is_sampled: self.is_sampled(),
            was_given: self.was_given,
            is_pooled: !self.prediction.task.can_have_head(),
        }
    }

    /// Takes the teacher's answer, as the client's index of the option, and notes in the ledger's
    /// entry how the local one compares.
    pub(crate) fn settle(self, option: usize, entry: &mut Entry) {
        let prediction = &self.prediction;
        let Some(label) = prediction.signature.label_of(option) else {
            return;
        };
        let scores = prediction.scores.as_ref();
        let trial = scores.map(|scores| prediction.task.trial(scores, label));

        entry.comparison = trial.map(|trial| self.comparison(trial));
        if self.teaches {
            entry.was_lost = self.resolve(label, trial);
        }
    }

    /// For a sampled decision, this returns whether the answer was lost.
    fn resolve(self, label: usize, trial: Option<Trial>) -> Option<bool> {
        let is_sampled = self.is_sampled();
        let prediction = &self.prediction;
        let task = &prediction.task;

        let mut state = task.state();
        if state.epoch != prediction.epoch {
            return None;
        }
        if is_sampled && let Some(max_loss) = prediction.max_loss {
            let has_drifted = state.certificate.observe(max_loss, self.was_kept, trial);
            if has_drifted {
                state.begin_epoch();
                tracing::warn!(
                    "audits show that {} has drifted, so it escalates until it is certified anew",
                    task.id
                );
            }
        } else {
            state.count_example();
        }
        let is_due = state.certificate.is_evaluation_due() || state.is_training_due();
        drop(state);

        let decision = self.decision;
        store::save_with(&prediction.learner.database, task, move |connection| {
            store::examples::set_teachers_label(connection, &decision, label)
        });
        if is_due {
            prediction.learner.queue_training(task);
        }

        let was_lost = self.was_given && trial.is_some_and(|trial| !trial.is_right());
        is_sampled.then_some(was_lost)
    }
}
