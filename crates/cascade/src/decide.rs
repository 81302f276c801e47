//! Answers typed questions: the judge first, then each tier for those that are still in doubt.

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::Usage;
use reflexd_wire::ApiError;
use reflexd_wire::decisions::{Answer, Distribution, Inquiry, Verdict};

use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Reading;
use crate::ledger::{Entry, Outcome};
use crate::upstream::{Failure, Failures, Tier};
use crate::{Cascade, OnFailure, off_the_runtime};

/// One question on its way through the tiers.
struct Case {
    entry: Entry,
    /// From the highest tier that has answered.
    answer: Option<Distribution>,
    /// Why the judge could not answer.
    refusal: Option<ApiError>,
    is_open: bool,
    failures: Failures,
    /// Its share of the last call that it was in.
    last_cost: f64,
}

impl Cascade {
    /// Errors about the state name `field`.
    pub async fn decide(
        self: Arc<Self>,
        request: &str,
        inquiry: Inquiry,
        field: &'static str,
    ) -> Result<Verdict, ApiError> {
        let (started, inquiry) = (Instant::now(), Arc::new(inquiry));
        let gate = Gate::new(&self, &inquiry.wishes, |_| true)?;
        let blank = inquiry
            .questions
            .iter()
            .map(|question| Case::new(Entry::of_question(request, question, gate.first_route())));
        let mut cases: Vec<Case> = blank.collect();
        let model = match &gate {
            Gate::Pinned(tier) => tier.name(),
            Gate::Shut(_) | Gate::Open { .. } => {
                self.judge_all(&inquiry, field, &gate, &mut cases).await?;
                self.judge.model.name()
            }
        };
        for (index, tier) in gate.tiers().iter().enumerate() {
            let is_last = index + 1 == gate.tiers().len();
            escalate(tier, &inquiry, &mut cases, |answer| !is_last && gate.doubts(answer.top())).await;
        }
        self.price_upstream_only(&inquiry, &mut cases);

        let answers: Result<Vec<Answer>, ApiError> =
            cases.iter_mut().map(|case| case.close(self.options.on_failure)).collect();
        let mut usage = Usage::default();
        for Case { entry, .. } in &mut cases {
            usage += entry.local;
            usage += entry.upstream;
            entry.latency = started.elapsed();
            entry.outcome = if answers.is_ok() { Outcome::Answered } else { Outcome::Failed };
        }
        self.ledger.record(cases.into_iter().map(|case| case.entry).collect()).await;
        Ok(Verdict { model: model.to_owned(), answers: answers?, usage })
    }

    async fn judge_all(
        self: &Arc<Self>,
        inquiry: &Arc<Inquiry>,
        field: &'static str,
        gate: &Gate,
        cases: &mut [Case],
    ) -> Result<(), ApiError> {
        let (cascade, inquiry) = (Arc::clone(self), Arc::clone(inquiry));
        let asked = off_the_runtime(move || Ok(cascade.judge.ask_all(&inquiry, field))).await?;
        // With nowhere to go, one refusal fails the request, so the other questions are not worth computing.
        let fatal = asked.iter().find_map(|asked| asked.as_ref().err()).filter(|_| gate.tiers().is_empty()).cloned();
        for (case, asked) in cases.iter_mut().zip(asked) {
            match fatal.clone().map_or(asked, Err) {
                Ok(asked) => case.hear_the_judge(asked.read().await, gate),
                Err(refusal) => case.hear_the_judge(Err(refusal), gate),
            }
        }
        Ok(())
    }

    /// What one call to the last tier with all the questions costs: an estimate, unless that is just what happened.
    fn price_upstream_only(&self, inquiry: &Inquiry, cases: &mut [Case]) {
        let Some(last) = self.tiers.last() else { return };
        let all_went = cases.iter().all(|case| case.entry.route.tier == last.name() && case.last_cost > 0.0);
        let share = last.estimate_for_decisions(inquiry) / cases.len() as f64;
        for case in cases {
            case.entry.upstream_only_usd = Some(if all_went { case.last_cost } else { share });
        }
    }
}

/// Sends the open questions up in one call, whose cost they share evenly.
async fn escalate(tier: &Arc<Tier>, inquiry: &Inquiry, cases: &mut [Case], doubts: impl Fn(&Distribution) -> bool) {
    let open = cases.iter_mut().zip(&inquiry.questions).filter(|(case, _)| case.is_open);
    let (cases, questions): (Vec<&mut Case>, Vec<_>) =
        open.map(|(case, question)| (case, Arc::clone(question))).unzip();
    if cases.is_empty() {
        return;
    }
    let (answers, cost) = tier.decide(Inquiry { questions, ..inquiry.clone() }).await;
    let shares = cost.split(cases.len());
    for ((case, answer), share) in cases.into_iter().zip(answers).zip(shares) {
        case.entry.charge(share);
        case.last_cost = share.usd;
        case.hear(tier, answer, &doubts);
    }
}

impl Case {
    fn new(entry: Entry) -> Self {
        Self { entry, answer: None, refusal: None, is_open: true, failures: Failures::default(), last_cost: 0.0 }
    }

    fn hear_the_judge(&mut self, reading: Result<Reading, ApiError>, gate: &Gate) {
        let route = &mut self.entry.route;
        match reading {
            Ok(Reading { distribution, label_mass, usage }) => {
                route.reason = gate.reason(distribution.top());
                (route.probability, route.label_mass) = (Some(distribution.top()), label_mass);
                self.entry.local = usage;
                self.is_open = gate.doubts(distribution.top());
                self.answer = Some(distribution);
            }
            Err(refusal) => {
                route.reason = reason_for_refusal(&refusal);
                self.refusal = Some(refusal);
            }
        }
    }

    fn hear(&mut self, tier: &Tier, answer: Result<Distribution, Failure>, doubts: impl Fn(&Distribution) -> bool) {
        match answer {
            Ok(answer) => {
                self.entry.route.tier = tier.name().to_owned();
                self.is_open = doubts(&answer);
                self.answer = Some(answer);
            }
            Err(failure) => self.failures.push(tier, failure),
        }
    }

    fn close(&mut self, on_failure: OnFailure) -> Result<Answer, ApiError> {
        self.entry.route.degraded = Some(self.failures.to_string()).filter(|cause| self.is_open && !cause.is_empty());
        match self.answer.take().filter(|_| !self.is_open || on_failure == OnFailure::Degrade) {
            Some(distribution) => Ok(Answer { distribution, route: self.entry.route.clone() }),
            None => Err(self.failures.error(self.refusal.take())),
        }
    }
}
