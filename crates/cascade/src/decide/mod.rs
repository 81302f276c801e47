//! Answers typed questions: locally first, then by each tier for those that are still in doubt.

mod case;

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{ApiError, Usage};
use reflexd_wire::decisions::{Answer, Inquiry, Question, Verdict};

use self::case::Case;
use crate::gate::Gate;
use crate::ledger::{Entry, Outcome};
use crate::upstream::{Occasion, Outline, Upstream};
use crate::{Cascade, off_the_runtime};

/// A longer question is not learned, since to recognize it would hold up other requests.
const MOST_LEARNED_BYTES: usize = 1 << 20;

/// The cases that pass the test, and the inquiry with their questions alone.
fn select<'a>(
    inquiry: &Inquiry,
    cases: &'a mut [Case],
    test: impl Fn(&Case) -> bool,
) -> (Vec<&'a mut Case>, Inquiry) {
    let passing = cases
        .iter_mut()
        .zip(&inquiry.questions)
        .filter(|(case, _)| test(case));
    let (cases, questions) = passing
        .map(|(case, question)| (case, Arc::clone(question)))
        .unzip();
    (
        cases,
        Inquiry {
            questions,
            ..inquiry.clone()
        },
    )
}

impl Cascade {
    /// Errors about the state name `field`.
    pub async fn decide(
        self: Arc<Self>,
        request: &str,
        inquiry: Inquiry,
        field: &'static str,
    ) -> Result<Verdict, ApiError> {
        self.check_model(&inquiry.wishes)?;
        let (started, gate) = (Instant::now(), Gate::new(&self, &inquiry.wishes, |_| true)?);
        let learner = self
            .learner
            .as_ref()
            .filter(|_| !matches!(gate, Gate::Pinned(_)));
        let class = self.class(&inquiry.wishes.caller.scope, &gate, |_| true);
        let case = |question: &Arc<Question>| {
            let briefing = learner
                .filter(|_| {
                    question.options.len() > 1 && question.text_bytes() <= MOST_LEARNED_BYTES
                })
                .map(|learner| learner.brief_on_question(class, question));
            Case::new(
                Entry::of_question(
                    request,
                    &inquiry.wishes.caller.name,
                    question,
                    gate.first_route(),
                ),
                briefing,
            )
        };
        let mut cases: Vec<Case> = inquiry.questions.iter().map(case).collect();
        let model = match &gate {
            Gate::Pinned(tier) => tier.name(),
            Gate::Shut(_) | Gate::Open { .. } => {
                self.answer_locally(&inquiry, field, &gate, &mut cases)
                    .await?;
                self.judge.model.name()
            }
        };
        for tier in gate.tiers() {
            escalate(tier, &inquiry, &mut cases, &gate).await;
        }
        if let Some(teacher) = gate.teacher() {
            self.audit(teacher, &inquiry, &mut cases);
        }
        self.price_upstream_only(&inquiry, &mut cases);

        let answers: Result<Vec<Answer>, ApiError> = cases
            .iter_mut()
            .map(|case| case.close(self.options.on_failure))
            .collect();
        let mut usage = Usage::default();
        for Case { entry, .. } in &mut cases {
            usage += entry.local;
            usage += entry.upstream;
            entry.latency = started.elapsed();
            entry.outcome = if answers.is_ok() {
                Outcome::Answered
            } else {
                Outcome::Failed
            };
        }
        self.ledger
            .record(cases.into_iter().map(|case| case.entry).collect())
            .await;
        Ok(Verdict {
            model: model.to_owned(),
            answers: answers?,
            usage,
        })
    }

    async fn answer_locally(
        self: &Arc<Self>,
        inquiry: &Inquiry,
        field: &'static str,
        gate: &Gate,
        cases: &mut [Case],
    ) -> Result<(), ApiError> {
        let needs_sentence = cases
            .iter()
            .filter_map(|case| case.briefing.as_ref())
            .any(|each| each.needs_encoder);
        let (cascade, (_, to_judge)) =
            (Arc::clone(self), select(inquiry, cases, Case::needs_judge));
        let read = move || {
            // First, since the two would otherwise fight over the cores.
            let sentence = cascade
                .learner
                .as_ref()
                .filter(|_| needs_sentence)
                .map(|learner| learner.encode(&to_judge.state));
            Ok((
                sentence.unwrap_or_default(),
                cascade.judge.ask_all(&to_judge, field),
            ))
        };
        let (sentence, asked) = off_the_runtime(read).await?;
        // With nowhere to go, one refusal fails the request, so the other questions are not worth computing.
        let fatal = asked
            .iter()
            .find_map(|asked| asked.as_ref().err())
            .filter(|_| gate.tiers().is_empty())
            .cloned();
        let mut asked = asked
            .into_iter()
            .map(|asked| fatal.clone().map_or(asked, Err));
        for case in cases {
            let reading = match case.needs_judge().then(|| asked.next()).flatten() {
                Some(Ok(asked)) => Some(asked.read().await),
                Some(Err(refusal)) => Some(Err(refusal)),
                None => None,
            };
            case.answer_locally(reading, &sentence, gate);
        }
        Ok(())
    }

    /// Asks the teacher about the sampled questions that did not reach it, while the client has its answer.
    fn audit(&self, teacher: &Arc<Upstream>, inquiry: &Inquiry, cases: &mut [Case]) {
        let (cases, inquiry) = select(inquiry, cases, |case| {
            case.pupil.as_ref().is_some_and(|pupil| pupil.is_sampled())
        });
        let audited: Vec<_> = cases
            .into_iter()
            .filter_map(|case| Some((case.pupil.take()?, case.entry.audit(teacher.name()))))
            .collect();
        if audited.is_empty() {
            return;
        }
        let (teacher, ledger) = (Arc::clone(teacher), self.ledger.clone());
        tokio::spawn(async move {
            let _turn = teacher.audit_slot().await;
            let (started, (answers, cost)) = (
                Instant::now(),
                teacher.decide(inquiry, Occasion::Audit).await,
            );
            let (shares, mut entries) = (cost.split(audited.len()), Vec::new());
            for (((pupil, mut entry), answer), share) in
                audited.into_iter().zip(answers).zip(shares)
            {
                entry.end_audit(share, started, answer.is_ok());
                if let Ok(answer) = answer {
                    entry.was_lost = pupil.teach(answer.mode());
                }
                entries.push(entry);
            }
            ledger.record(entries).await;
        });
    }

    /// What one call to the last tier with all the questions costs: an estimate, unless that is just what happened.
    fn price_upstream_only(&self, inquiry: &Inquiry, cases: &mut [Case]) {
        let Some(last) = self.tiers.last() else {
            return;
        };
        let all_went = cases
            .iter()
            .all(|case| case.entry.route.tier == last.name() && case.last_cost > Some(0.0));
        let outline = Outline::of_inquiry(inquiry);
        let share = last
            .price(last.estimate(outline, outline.guess()))
            .map(|usd| usd / cases.len() as f64);
        for case in cases {
            case.entry.upstream_only_usd = if all_went { case.last_cost } else { share };
        }
    }
}

/// Sends the open questions up in one call, whose cost they share evenly.
async fn escalate(tier: &Arc<Upstream>, inquiry: &Inquiry, cases: &mut [Case], gate: &Gate) {
    let (cases, inquiry) = select(inquiry, cases, |case| case.is_open);
    if cases.is_empty() {
        return;
    }
    let (answers, cost) = tier.decide(inquiry, Occasion::Answer).await;
    let shares = cost.split(cases.len());
    for ((case, answer), share) in cases.into_iter().zip(answers).zip(shares) {
        case.entry.charge(share);
        case.last_cost = share.usd();
        case.hear(tier, answer, gate);
    }
}
