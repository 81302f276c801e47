//! One question, on its way from the local model through the upstreams to its answer.

use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::decisions::{Answer, Distribution};

use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Judgement;
use crate::learn::{Features, PendingLabel, Prediction, StateEmbedding};
use crate::ledger::{Entry, Forecast};
use crate::options::OnFailure;
use crate::upstream::{Failure, Failures, Upstream};

pub(crate) struct Decision {
    pub(crate) entry: Entry,
    /// Whether it still lacks an answer that is good enough to return.
    pub(crate) needs_escalation: bool,
    /// Whether the local answer has passed its threshold.
    pub(crate) has_passed: bool,
    /// Its share of the cost of the last call that it was part of.
    pub(super) last_call_usd: Option<f64>,
    /// The learner's part in the local answer. It becomes `pending_label` once that is given.
    prediction: Option<Prediction>,
    /// This is taken once the teacher has been asked.
    pub(crate) pending_label: Option<PendingLabel>,
    /// The answer of the last model that gave one.
    pub(crate) answer: Option<Distribution>,
    /// Why the local model could not answer.
    pub(crate) refusal: Option<ApiError>,
    failures: Failures,
}

impl Decision {
    pub(crate) fn new(mut entry: Entry, prediction: Option<Prediction>) -> Self {
        if let Some(prediction) = &prediction {
            prediction.annotate(&mut entry);
        }
        Self {
            entry,
            needs_escalation: true,
            has_passed: false,
            last_call_usd: None,
            prediction,
            pending_label: None,
            answer: None,
            refusal: None,
            failures: Failures::default(),
        }
    }

    pub(super) fn needs_judge(&self) -> bool {
        self.prediction
            .as_ref()
            .is_none_or(|prediction| prediction.needs_judge)
    }

    pub(super) fn needs_encoder(&self) -> bool {
        self.prediction
            .as_ref()
            .is_some_and(|prediction| prediction.needs_encoder)
    }

    /// Whether it was drawn for the certification sample, and the teacher has not been asked.
    pub(super) fn needs_audit(&self) -> bool {
        self.pending_label
            .as_ref()
            .is_some_and(PendingLabel::is_sampled)
    }

    /// There is no `judgement` if the judge was not needed.
    pub(super) fn answer_locally(
        &mut self,
        judgement: Option<Result<Judgement, ApiError>>,
        embedding: &StateEmbedding,
        gate: &Gate,
    ) {
        let mut features = Features::default();
        match judgement {
            Some(Ok(judgement)) => {
                features = Features::from_judgement(&judgement);
                self.entry.route.label_mass = judgement.label_mass;
                self.entry.local = judgement.usage;
                self.answer = Some(judgement.distribution);
            }
            Some(Err(refusal)) => self.refusal = Some(refusal),
            None => {}
        }

        if let Some(prediction) = &mut self.prediction {
            if prediction.needs_encoder {
                features.set_embedding(embedding);
            }
            if let Some(heads_answer) = prediction.score(features) {
                self.answer = Some(heads_answer);
            }
        }
        self.apply_gate(gate);

        // A decision without a local answer is stored too, since a later head may accept such
        // states and must be certified on them.
        if let Some(prediction) = self.prediction.take() {
            let mut label = prediction.store(&self.entry.route.id, self.has_passed);
            if gate.is_shadow() {
                label.put_in_shadow(label.would_reach_teacher());
            }
            self.entry.comparison = label.comparison_for_feedback();
            self.pending_label = Some(label);
        }
    }

    fn apply_gate(&mut self, gate: &Gate) {
        let route = &mut self.entry.route;
        let Some(answer) = &self.answer else {
            let refusal = self.refusal.get_or_insert_with(encoder_failed);
            route.reason = reason_for_refusal(refusal);
            self.entry.forecasts = gate.forecast_escalation();
            return;
        };

        let prediction = self.prediction.as_ref();
        let probability = prediction
            .and_then(Prediction::probability)
            .unwrap_or(answer.top());
        if answer.probabilities().len() == 1 {
            // A question's only option cannot be wrong, so it needs no certificate.
            self.has_passed = gate.admit_at_fixed_threshold(probability, route);
            let budgets = gate.forecast_budgets().into_iter();
            self.entry.forecasts = budgets.map(Forecast::certain).collect();
        } else {
            self.has_passed = gate.admit(probability, prediction, route);
            self.entry.forecasts = gate.forecast(probability, prediction);
        }
        self.needs_escalation = !self.has_passed || gate.is_shadow();
    }

    pub(super) fn take_upstream_answer(
        &mut self,
        upstream: &Upstream,
        answer: Result<Distribution, Failure>,
        gate: &Gate,
    ) {
        let is_teacher = gate.is_teacher(upstream);
        // This is taken even after a failure, since an audit would only repeat the same call.
        let pending_label = if is_teacher {
            self.pending_label.take()
        } else {
            None
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(failure) => return self.failures.push(upstream, failure),
        };

        if let Some(pending_label) = pending_label {
            pending_label.settle(answer.mode(), &mut self.entry);
        }
        self.entry.route.has_certificate &= is_teacher;
        self.entry.route.answered_by = upstream.name().to_owned();
        self.needs_escalation = gate.escalates_past(upstream, answer.top());
        self.answer = Some(answer);
    }

    pub(super) fn finish(&mut self, on_failure: OnFailure) -> Result<Answer, ApiError> {
        if self.needs_escalation && !self.failures.is_empty() {
            self.entry.route.degraded = Some(self.failures.to_string());
        }

        let is_acceptable = !self.needs_escalation || on_failure == OnFailure::Degrade;
        match self.answer.take() {
            Some(distribution) if is_acceptable => Ok(Answer {
                distribution,
                route: self.entry.route.clone(),
            }),
            _ => Err(self.failures.to_error(self.refusal.take())),
        }
    }
}

fn encoder_failed() -> ApiError {
    ApiError::new(
        ErrorKind::Internal,
        "The encoder failed; see the server's log.",
    )
}
