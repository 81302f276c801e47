//! The local side of a chat turn: has the model write a reply, and has the judge score it.

use std::sync::Arc;

use futures_util::StreamExt;
use reflexd_chat::{ApiError, Event, Events, FinishReason, Reason, Usage};

use super::Turn;
use super::draft::{Draft, JudgedDraft};
use super::responder::Responder;
use crate::blocking::run_blocking;
use crate::gate::{Gate, reason_for_refusal};
use crate::judge::{Judgement, PendingJudgement};
use crate::learn::{Features, Prediction};
use crate::upstream::RequestKind;

/// What there is to fall back on if no upstream answers.
pub(super) enum Fallback {
    /// A whole local reply, with its closing events.
    Draft(Vec<Event>),
    /// A whole local reply that is invalid or loops.
    UnsoundDraft(Vec<Event>),
    /// The local model has yet to write a whole reply.
    NoDraft,
    /// The local model cannot answer this turn.
    Refusal(ApiError),
}

enum CheckedDraft {
    Faulty(Reason),
    /// The draft has no fault, and the judge has been asked about it.
    Submitted(PendingJudgement, Box<Draft>),
}

/// Truncation does not count. A reply that the client's own limit has cut says so itself, and an
/// upstream's would be cut as well.
fn is_unsound(reason: Reason) -> bool {
    matches!(reason, Reason::Invalid | Reason::Looping)
}

impl Turn {
    /// Sends the local reply as it is written, for a turn where nothing could replace it.
    pub(super) async fn stream_local_reply(
        self: &Arc<Self>,
        responder: &mut Responder,
    ) -> Result<(), ApiError> {
        let mut events = self.start_generating(self.query.max_tokens).await?;
        let mut draft = Draft::default();
        while let Some(event) = events.next().await {
            if let Some(event) = draft.absorb(event?) {
                responder.send(event).await;
            }
        }
        responder.entry.local += draft.reply.usage;

        if let Gate::Closed(_) = self.gate {
            // The reply is judged all the same, which shows the user what an open gate would do.
            self.judge(draft, responder).await.ok();
        }
        Ok(())
    }

    /// Writes a draft and judges it. The draft may be released if the reason is `Confident`.
    pub(super) async fn draft_and_judge(
        self: &Arc<Self>,
        responder: &mut Responder,
    ) -> Result<(Reason, Fallback), ApiError> {
        let client_limit = self.query.max_tokens.unwrap_or(usize::MAX);
        let draft_limit = self.cascade.options.draft_tokens;
        let limit = client_limit.min(draft_limit);
        let (draft, events) = self.write_draft(limit, responder).await?;
        if client_limit == 0 && !self.gate.is_shadow() {
            // The client only wanted its prompt cached.
            return Ok((Reason::Confident, Fallback::Draft(events)));
        }

        let hit_draft_limit = draft_limit < client_limit
            && draft.token_count() == draft_limit
            && draft.finish() == Some(&FinishReason::Length);
        let is_incomplete = draft.is_looping || hit_draft_limit;
        let reason = match self.judge(draft, responder).await {
            Ok(reason) => reason,
            Err(error) => reason_for_refusal(&error),
        };

        let fallback = if is_incomplete {
            Fallback::NoDraft
        } else if is_unsound(reason) {
            Fallback::UnsoundDraft(events)
        } else {
            Fallback::Draft(events)
        };
        Ok((reason, fallback))
    }

    /// Returns a whole local reply, or `None` if it turns out invalid or loops.
    pub(super) async fn write_sound_reply(
        self: &Arc<Self>,
        responder: &mut Responder,
    ) -> Result<Option<Vec<Event>>, ApiError> {
        let limit = self.query.max_tokens.unwrap_or(usize::MAX);
        let (draft, events) = self.write_draft(limit, responder).await?;

        let turn = Arc::clone(self);
        let fault = run_blocking(move || Ok(draft.fault(&turn.conversation))).await?;
        if fault.is_some_and(is_unsound) {
            return Ok(None);
        }
        Ok(Some(events))
    }

    /// Starts the local model, and has it report each token's log-probability.
    async fn start_generating(
        self: &Arc<Self>,
        max_tokens: Option<usize>,
    ) -> Result<Events, ApiError> {
        let turn = Arc::clone(self);
        let start = move || {
            let mut query = turn.query.clone();
            query.max_tokens = max_tokens;
            query.sampling.logprobs = Some(0);
            let drafter = &turn.cascade.drafter;
            drafter.respond(&query, &turn.cache_scope, turn.protocol.field_names())
        };
        run_blocking(start).await
    }

    /// Writes a reply and holds its events back from the client. It stops early if it loops.
    async fn write_draft(
        self: &Arc<Self>,
        max_tokens: usize,
        responder: &mut Responder,
    ) -> Result<(Draft, Vec<Event>), ApiError> {
        let mut events = self.start_generating(Some(max_tokens)).await?;
        let mut draft = Draft::default();
        let mut held_back = Vec::new();
        while !draft.is_looping
            && let Some(event) = events.next().await
        {
            if let Some(event) = draft.absorb(event?) {
                held_back.push(event);
            }
        }

        responder.entry.local += Usage {
            generated_tokens: draft.token_count(),
            ..draft.reply.usage
        };
        if self.query.is_recorded
            && let Some(choice) = draft.choice()
        {
            let drafted = Event::Drafted(Box::new(choice.clone()));
            responder.send(drafted).await;
        }
        Ok((draft, held_back))
    }

    /// Returns the reason for keeping or escalating the draft.
    async fn judge(
        self: &Arc<Self>,
        draft: Draft,
        responder: &mut Responder,
    ) -> Result<Reason, ApiError> {
        let turn = Arc::clone(self);
        match run_blocking(move || turn.check_and_submit(draft)).await? {
            CheckedDraft::Faulty(fault) => {
                responder.entry.route.probability = Some(0.0);
                Ok(fault)
            }
            CheckedDraft::Submitted(pending, draft) => {
                let judgement = pending.wait().await?;
                responder.entry.local += judgement.usage;
                responder.entry.route.label_mass = judgement.label_mass;
                self.apply_gate(&draft, &judgement, responder);
                Ok(responder.entry.route.reason)
            }
        }
    }

    /// This validates and tokenizes, so it belongs on a thread that may block.
    fn check_and_submit(&self, draft: Draft) -> Result<CheckedDraft, ApiError> {
        if let Some(fault) = draft.fault(&self.conversation) {
            return Ok(CheckedDraft::Faulty(fault));
        }
        let pending = draft.submit_to_judge(
            &self.cascade,
            &self.conversation,
            &self.cache_scope,
            self.protocol.prompt_field(),
        )?;
        Ok(CheckedDraft::Submitted(pending, Box::new(draft)))
    }

    /// Notes in the route whether the draft is kept, and stores it as an example for the learner.
    fn apply_gate(&self, draft: &Draft, judgement: &Judgement, responder: &mut Responder) {
        let yes = judgement.distribution.probabilities()[0].min(draft.max_probability());
        let mut prediction = self.begin_prediction();
        if let Some(prediction) = &mut prediction {
            prediction.annotate(&mut responder.entry);
            prediction.score(Features {
                judge_probabilities: vec![yes, 1.0 - yes],
                ..Features::from_judgement(judgement)
            });
        }

        let probability = prediction
            .as_ref()
            .and_then(Prediction::probability)
            .unwrap_or(yes);
        let route = &mut responder.entry.route;
        let has_passed = self.gate.admit(probability, prediction.as_ref(), route);
        responder.entry.forecasts = self.gate.forecast(probability, prediction.as_ref());

        if let Some(prediction) = prediction {
            // Feedback is about the reply that the client saw, so it must not find a draft that
            // was replaced.
            let id = if has_passed && !self.gate.is_shadow() {
                route.id.clone()
            } else {
                format!("{}_draft", route.id)
            };
            let mut pending_label = prediction.store(&id, has_passed);
            if self.gate.is_shadow() {
                pending_label.put_in_shadow(pending_label.would_reach_teacher());
            }
            responder.judged_draft = Some(JudgedDraft {
                pending_label,
                choice: draft.choice().cloned().unwrap_or_default(),
            });
        }
    }

    fn begin_prediction(&self) -> Option<Prediction> {
        let cascade = &self.cascade;
        let learner = cascade.learner.as_ref()?;
        let scope = &self.routing.caller.scope;
        let context = cascade.learning_context(scope, &self.gate, RequestKind::Chat);
        Some(learner.begin_draft(context, cascade.drafter.name()))
    }
}
