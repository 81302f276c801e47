//! Answers typed questions. The local model goes first, and then each upstream in turn gets the
//! questions that are still in doubt.

mod decision;

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{ApiError, Usage};
use reflexd_wire::decisions::{Answer, DecisionReply, DecisionRequest};

pub(crate) use self::decision::Decision;
use crate::blocking::run_blocking;
use crate::cascade::Cascade;
use crate::gate::Gate;
use crate::learn::{PendingLabel, StateEmbedding};
use crate::ledger::{Entry, Forecast, Ledger, Outcome};
use crate::upstream::{Purpose, RequestKind, RequestShape, Upstream};

/// A longer question is not learned, since hashing it would hold up other requests.
const MAX_LEARNED_QUESTION_BYTES: usize = 1 << 20;

impl Cascade {
    /// An error about the state names the request's `field`.
    pub async fn decide(
        self: Arc<Self>,
        request_id: &str,
        request: DecisionRequest,
        field: &'static str,
    ) -> Result<DecisionReply, ApiError> {
        self.check_model(&request.routing)?;
        let started = Instant::now();
        let gate = self.gate(&request.routing, RequestKind::Decision)?;
        let mut decisions = self.start_decisions(request_id, &request, &gate);

        if !gate.is_pinned() {
            self.decide_locally(&request, field, &gate, &mut decisions)
                .await?;
            forecast_the_call(&mut decisions);
        }
        for upstream in gate.upstreams() {
            escalate(upstream, &request, &mut decisions, &gate).await;
        }
        if let Some(teacher) = gate.teacher() {
            self.spawn_audit(teacher, &request, &mut decisions);
        }
        self.price_upstream_only(&request, &mut decisions);

        let answers: Result<Vec<Answer>, ApiError> = decisions
            .iter_mut()
            .map(|decision| decision.finish(gate.on_failure(&self.options)))
            .collect();
        let mut usage = Usage::default();
        let mut entries = Vec::new();
        for Decision { mut entry, .. } in decisions {
            usage += entry.local;
            usage += entry.upstream;
            entry.latency = started.elapsed();
            entry.outcome = Outcome::of(&answers);
            entries.push(entry);
        }
        self.ledger.record(entries).await;

        let model = match &gate {
            Gate::Pinned(upstream) => upstream.name(),
            Gate::Closed(_) | Gate::Open { .. } => self.judge.model.name(),
        };
        Ok(DecisionReply {
            model: model.to_owned(),
            answers: answers?,
            usage,
            run: None,
        })
    }

    fn start_decisions(
        &self,
        request_id: &str,
        request: &DecisionRequest,
        gate: &Gate,
    ) -> Vec<Decision> {
        let caller = &request.routing.caller;
        let context = self.learning_context(&caller.scope, gate, RequestKind::Decision);

        let mut decisions = Vec::new();
        for question in &request.questions {
            let is_learnable = !gate.is_pinned()
                && question.options.len() > 1
                && question.text_bytes() <= MAX_LEARNED_QUESTION_BYTES;
            let prediction = match &self.learner {
                Some(learner) if is_learnable => Some(learner.begin_question(context, question)),
                _ => None,
            };
            let entry =
                Entry::for_question(request_id, &caller.name, question, gate.initial_route());
            decisions.push(Decision::new(entry, prediction));
        }
        decisions
    }

    pub(crate) async fn decide_locally(
        self: &Arc<Self>,
        request: &DecisionRequest,
        field: &'static str,
        gate: &Gate,
        decisions: &mut [Decision],
    ) -> Result<(), ApiError> {
        let needs_encoder = decisions.iter().any(Decision::needs_encoder);
        let (_, for_the_judge) = select(request, decisions, Decision::needs_judge);
        let cascade = Arc::clone(self);
        let submit = move || {
            // The encoder runs before the judge starts, or the two would compete for the cores.
            let embedding = match &cascade.learner {
                Some(learner) if needs_encoder => learner.encode(&for_the_judge.state),
                _ => StateEmbedding::default(),
            };
            let pending = cascade.judge.ask_all(&for_the_judge, field);
            Ok((embedding, pending))
        };
        let (embedding, mut pending) = run_blocking(submit).await?;

        // Without an upstream one refusal fails the whole request, so the other questions are not
        // worth computing.
        if gate.upstreams().is_empty()
            && let Some(refusal) = pending.iter().find_map(|each| each.as_ref().err()).cloned()
        {
            pending.fill_with(|| Err(refusal.clone()));
        }

        let mut pending = pending.into_iter();
        for decision in decisions {
            let mut judgement = None;
            if decision.needs_judge() {
                judgement = match pending.next() {
                    Some(Ok(submitted)) => Some(submitted.wait().await),
                    Some(Err(refusal)) => Some(Err(refusal)),
                    None => None,
                };
            }
            decision.answer_locally(judgement, &embedding, gate);
        }
        Ok(())
    }

    /// Asks the teacher about the sampled questions that did not reach it. The client does not
    /// wait for this.
    fn spawn_audit(
        &self,
        teacher: &Arc<Upstream>,
        request: &DecisionRequest,
        decisions: &mut [Decision],
    ) {
        let (decisions, request) = select(request, decisions, Decision::needs_audit);
        let mut audited = Vec::new();
        for decision in decisions {
            if let Some(pending_label) = decision.pending_label.take() {
                audited.push((pending_label, decision.entry.for_audit(teacher.name())));
            }
        }

        if !audited.is_empty() {
            let teacher = Arc::clone(teacher);
            tokio::spawn(audit(teacher, self.ledger.clone(), request, audited));
        }
    }

    /// Notes what it costs to put all the questions to the last upstream in one call. That is an
    /// estimate, unless it is just what happened.
    fn price_upstream_only(&self, request: &DecisionRequest, decisions: &mut [Decision]) {
        let Some(last) = self.last_upstream(RequestKind::Decision) else {
            return;
        };
        let answered_all = decisions.iter().all(|decision| {
            decision.entry.route.answered_by == last.name() && decision.last_call_usd > Some(0.0)
        });
        let shape = RequestShape::of_request(request);
        let usage = last.estimator.estimate(shape, shape.guess_usage());
        let estimated_share = last.price(usage).map(|usd| usd / decisions.len() as f64);

        for decision in decisions {
            decision.entry.upstream_only_tokens =
                Some(usage.prompt_tokens + usage.generated_tokens);
            decision.entry.upstream_only_usd = if answered_all {
                decision.last_call_usd
            } else {
                estimated_share
            };
        }
    }
}

/// A call for fewer questions still pays for the whole state. So a forecast counts a saving only
/// where no question would have needed a call.
fn forecast_the_call(decisions: &mut [Decision]) {
    let joint = Forecast::of_all(decisions.iter().map(|decision| &decision.entry));
    for decision in decisions {
        for (own, joint) in decision.entry.forecasts.iter_mut().zip(&joint) {
            own.no_call = joint.no_call;
        }
    }
}

/// Returns the decisions that match, and a copy of the request that has only their questions.
fn select<'a>(
    request: &DecisionRequest,
    decisions: &'a mut [Decision],
    matches: impl Fn(&Decision) -> bool,
) -> (Vec<&'a mut Decision>, DecisionRequest) {
    let mut selected = Vec::new();
    let mut questions = Vec::new();
    for (decision, question) in decisions.iter_mut().zip(&request.questions) {
        if matches(decision) {
            selected.push(decision);
            questions.push(Arc::clone(question));
        }
    }
    let request = DecisionRequest {
        questions,
        ..request.clone()
    };
    (selected, request)
}

/// Sends the questions that are still in doubt in one call, whose cost they share evenly.
async fn escalate(
    upstream: &Arc<Upstream>,
    request: &DecisionRequest,
    decisions: &mut [Decision],
    gate: &Gate,
) {
    let (decisions, request) = select(request, decisions, |decision| decision.needs_escalation);
    if decisions.is_empty() {
        return;
    }

    let (answers, cost) = upstream.decide(request, Purpose::Answer).await;
    let shares = cost.split(decisions.len());
    for ((decision, answer), share) in decisions.into_iter().zip(answers).zip(shares) {
        decision.entry.charge(share);
        decision.last_call_usd = share.usd();
        decision.take_upstream_answer(upstream, answer, gate);
    }
}

/// `audited` has an item for each of the request's questions.
async fn audit(
    teacher: Arc<Upstream>,
    ledger: Ledger,
    request: DecisionRequest,
    audited: Vec<(PendingLabel, Entry)>,
) {
    let _slot = teacher.audit_slot().await;
    let started = Instant::now();
    let (answers, cost) = teacher.decide(request, Purpose::Audit).await;
    let results = answers.into_iter().zip(cost.split(audited.len()));

    let mut entries = Vec::new();
    for ((pending_label, mut entry), (answer, share)) in audited.into_iter().zip(results) {
        entry.finish_audit(share, started, Outcome::of(&answer));
        if let Ok(answer) = answer {
            pending_label.settle(answer.mode(), &mut entry);
        }
        entries.push(entry);
    }
    ledger.record(entries).await;
}
