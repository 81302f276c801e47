//! One question on its way through the tiers.

use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::decisions::{Answer, Distribution};

use crate::OnFailure;
use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Reading;
use crate::learn::{Briefing, Features, Pupil, Sentence};
use crate::ledger::Entry;
use crate::upstream::{Failure, Failures, Upstream};

pub(super) struct Case {
    pub(super) entry: Entry,
    pub(super) is_open: bool,
    /// Its share of the last call that it was in.
    pub(super) last_cost: Option<f64>,
    /// Until it has been judged.
    pub(super) briefing: Option<Briefing>,
    /// From then until the teacher has answered.
    pub(super) pupil: Option<Pupil>,
    /// From the highest tier that has answered.
    answer: Option<Distribution>,
    /// Why the judge could not answer.
    refusal: Option<ApiError>,
    failures: Failures,
}

impl Case {
    pub(super) fn new(mut entry: Entry, briefing: Option<Briefing>) -> Self {
        briefing
            .iter()
            .for_each(|briefing| briefing.label(&mut entry));
        let failures = Failures::default();
        Self {
            entry,
            is_open: true,
            last_cost: None,
            briefing,
            pupil: None,
            answer: None,
            refusal: None,
            failures,
        }
    }

    pub(super) fn needs_judge(&self) -> bool {
        self.briefing
            .as_ref()
            .is_none_or(|briefing| briefing.needs_judge)
    }

    /// There is no reading where the judge was not needed.
    pub(super) fn answer_locally(
        &mut self,
        reading: Option<Result<Reading, ApiError>>,
        sentence: &Sentence,
        gate: &Gate,
    ) {
        let (route, mut features) = (&mut self.entry.route, Features::default());
        match reading {
            Some(Ok(reading)) => {
                features = reading.features();
                route.label_mass = reading.label_mass;
                self.entry.local = reading.usage;
                self.answer = Some(reading.distribution);
            }
            Some(Err(refusal)) => self.refusal = Some(refusal),
            None => {}
        }
        if let Some(briefing) = &mut self.briefing {
            if briefing.needs_encoder {
                features.add(sentence);
            }
            self.answer = briefing.score(features).or(self.answer.take());
        }
        let briefing = self.briefing.take();
        if let Some(answer) = &self.answer {
            let probability = briefing
                .as_ref()
                .and_then(Briefing::probability)
                .unwrap_or(answer.top());
            self.is_open = match answer.probabilities() {
                // Its only option cannot be wrong.
                [_] => !gate.admit_at_fixed_threshold(probability, route),
                _ => !gate.admit(probability, briefing.as_ref(), route),
            };
        } else {
            let crashed = || {
                ApiError::new(
                    ErrorKind::Internal,
                    "The encoder failed; see the server's log.",
                )
            };
            route.reason = reason_for_refusal(self.refusal.get_or_insert_with(crashed));
        }
        // Also without an answer, since a later head may take such states and must be certified on them.
        self.pupil = briefing.map(|briefing| briefing.enrol(&route.id, !self.is_open));
    }

    pub(super) fn hear(
        &mut self,
        tier: &Upstream,
        answer: Result<Distribution, Failure>,
        gate: &Gate,
    ) {
        // An audit would only ask the teacher the same again.
        let pupil = self.pupil.take_if(|_| gate.is_teacher(tier));
        match answer {
            Ok(answer) => {
                if let Some(pupil) = pupil {
                    self.entry.was_lost = pupil.teach(answer.mode());
                }
                self.entry.route.has_certificate &= gate.is_teacher(tier);
                self.entry.route.tier = tier.name().to_owned();
                self.is_open = gate
                    .tiers()
                    .last()
                    .is_some_and(|last| last.name() != tier.name())
                    && gate.doubts(answer.top());
                self.answer = Some(answer);
            }
            Err(failure) => self.failures.push(tier, failure),
        }
    }

    pub(super) fn close(&mut self, on_failure: OnFailure) -> Result<Answer, ApiError> {
        self.entry.route.degraded =
            Some(self.failures.to_string()).filter(|cause| self.is_open && !cause.is_empty());
        match self
            .answer
            .take()
            .filter(|_| !self.is_open || on_failure == OnFailure::Degrade)
        {
            Some(distribution) => Ok(Answer {
                distribution,
                route: self.entry.route.clone(),
            }),
            None => Err(self.failures.error(self.refusal.take())),
        }
    }
}
