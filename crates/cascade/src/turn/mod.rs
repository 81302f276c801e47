//! Answers a chat turn. The local model writes a draft, which is either released whole or replaced
//! by an upstream's reply. A turn that is a decision needs no draft, and goes to [`structured`].

mod attachments;
mod audit;
mod draft;
mod escalation;
mod local;
mod responder;
mod structured;
mod stuck;
mod validity;

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{ApiError, Conversation, Events, Query, Reason, UNSUPPORTED};
use reflexd_wire::decisions::Form;
use reflexd_wire::{Protocol, RoutingOptions};
use tokio::sync::mpsc;

use self::local::Fallback;
use self::responder::Responder;
use crate::cascade::Cascade;
use crate::conversations::PromptHashes;
use crate::gate::{Gate, reason_for_refusal};
use crate::ledger::Entry;
use crate::options::OnFailure;
use crate::upstream::{Bill, Failures, Meter, RequestKind, RequestShape};

/// The parts of a turn that never change. Those that do are in its [`Responder`].
struct Turn {
    cascade: Arc<Cascade>,
    query: Query,
    conversation: Conversation,
    prompt_hashes: PromptHashes,
    protocol: Protocol,
    is_streamed: bool,
    gate: Gate,
    routing: RoutingOptions,
    /// The questions that it asks, if it is a decision.
    form: Option<Arc<Form>>,
    shape: RequestShape,
    cache_scope: String,
}

impl Cascade {
    /// Answers a request whose model is one of [`Cascade::models`]. Dropping the events ends all
    /// its work, including an upstream's.
    pub fn respond(
        self: Arc<Self>,
        request: &str,
        query: Query,
        routing: &RoutingOptions,
        protocol: Protocol,
        is_streamed: bool,
        meter: Meter,
    ) -> Result<Events, ApiError> {
        let conversation = supported_conversation(&query)?.clone();
        let gate = self.gate(routing, RequestKind::Chat)?;
        let cache_scope = routing.cache_scope();
        let prompt_hashes = PromptHashes::new(&cache_scope, &conversation);

        let mut entry = Entry::for_turn(
            request,
            &routing.caller.name,
            prompt_hashes.conversation_id(),
            gate.initial_route(),
        );
        entry.forecasts = gate.forecast_escalation();
        let bill = Bill::new(&routing.caller, &cache_scope).shown_on(meter);
        let form = self.form_of(&query, &conversation, &gate);
        let shape = match &form {
            Some(form) => RequestShape::of_form(&conversation, form),
            None => RequestShape::of_turn(&conversation),
        };
        let (sender, mut receiver) = mpsc::channel(1);
        let mut responder = Responder::new(Arc::clone(&self), entry, bill, shape, sender);
        let turn = Arc::new(Turn {
            cascade: self,
            query,
            conversation,
            prompt_hashes,
            protocol,
            is_streamed,
            gate,
            routing: routing.clone(),
            form: form.map(Arc::new),
            shape,
            cache_scope,
        });

        // The work is not spawned. It is polled as a part of the stream that yields no events of
        // its own, so that it is dropped with the stream.
        let work = async move {
            let result = turn.answer(&mut responder).await;
            responder.finish(result).await;
        };
        let work = stream::once(work).filter_map(async |()| None);
        let events = stream::poll_fn(move |context| receiver.poll_recv(context));
        Ok(stream::select(work, events).boxed())
    }

    fn form_of(&self, query: &Query, conversation: &Conversation, gate: &Gate) -> Option<Form> {
        // A head's answer is not written token by token, so nothing can cut it short.
        let may_be_cut = !query.stop.is_empty() || query.max_tokens == Some(0);
        if may_be_cut || gate.is_pinned() || self.escalates_only_decisions() {
            return None;
        }
        Form::of(conversation)
    }
}

fn supported_conversation(query: &Query) -> Result<&Conversation, ApiError> {
    let Some(conversation) = query.conversation() else {
        let why = "the cascade cannot continue a bare prompt";
        return Err(unsupported("model", why));
    };
    if query.choices > 1 {
        return Err(unsupported("n", "the cascade cannot give several replies"));
    }
    if query.sampling.logprobs.is_some() {
        return Err(unsupported("logprobs", "the cascade cannot give them"));
    }
    Ok(conversation)
}

fn unsupported(field: &str, why: &str) -> ApiError {
    let message = format!("`{field}` is not supported: {why}. The model `local` can.");
    ApiError {
        code: Some(UNSUPPORTED),
        ..ApiError::invalid(field, message)
    }
}

impl Turn {
    async fn answer(self: &Arc<Self>, responder: &mut Responder) -> Result<(), ApiError> {
        if let Some(form) = &self.form {
            return self.decide(form, responder).await;
        }
        if let Gate::Closed(_) = self.gate {
            return self.stream_local_reply(responder).await;
        }

        let escalations = &self.cascade.escalations;
        let sticky_turns = self.cascade.options.sticky_turns;
        let sticky_upstream = escalations.upstream_within(&self.prompt_hashes, sticky_turns);
        let sticky_upstream = sticky_upstream.as_deref();
        let (reason, fallback) = match self.reason_to_skip_draft(sticky_upstream) {
            Some(reason) => (reason, Fallback::NoDraft),
            None => match self.draft_and_judge(responder).await {
                Ok(judged) => judged,
                Err(error) => (reason_for_refusal(&error), Fallback::Refusal(error)),
            },
        };
        responder.entry.route.reason = reason;

        if reason == Reason::Confident
            && let Fallback::Draft(events) = fallback
        {
            self.spawn_audit(None, responder);
            responder.send_all(events).await;
            return Ok(());
        }

        let reply = match self.escalate(sticky_upstream, &responder.bill).await {
            Ok(reply) => reply,
            Err(failures) => return self.fall_back(fallback, &failures, responder).await,
        };
        if makes_next_turns_sticky(reason) {
            escalations.remember(&self.prompt_hashes, reply.upstream.name());
        }
        let is_from_teacher = self.gate.is_teacher(&reply.upstream);
        responder.entry.route.has_certificate &= is_from_teacher;

        let whole_reply = self.forward(reply, responder).await?;
        let reference = if is_from_teacher { whole_reply } else { None };
        self.spawn_audit(reference, responder);
        Ok(())
    }

    fn reason_to_skip_draft(&self, sticky_upstream: Option<&str>) -> Option<Reason> {
        if self.gate.is_pinned() {
            Some(Reason::Pinned)
        } else if attachments::are_needed(&self.conversation) {
            Some(Reason::Images)
        } else if sticky_upstream.is_some() {
            Some(Reason::Sticky)
        } else if stuck::is_stuck(&self.conversation.messages) {
            Some(Reason::Stuck)
        } else {
            None
        }
    }

    /// Answers a turn that no upstream has answered, as far as the options allow.
    async fn fall_back(
        self: &Arc<Self>,
        fallback: Fallback,
        failures: &Failures,
        responder: &mut Responder,
    ) -> Result<(), ApiError> {
        responder.entry.route.degraded = Some(failures.to_string());
        let on_failure = self.gate.on_failure(&self.cascade.options);
        let refused_locally_too = |refusal| failures.to_error(Some(refusal));

        let events = match (fallback, on_failure) {
            (Fallback::Refusal(refusal), _) => return Err(refused_locally_too(refusal)),
            (_, OnFailure::Error) | (Fallback::UnsoundDraft(_), OnFailure::Auto) => None,
            (Fallback::Draft(events) | Fallback::UnsoundDraft(events), _) => Some(events),
            (Fallback::NoDraft, OnFailure::Auto) => {
                let written = self.write_sound_reply(responder).await;
                written.map_err(refused_locally_too)?
            }
            (Fallback::NoDraft, OnFailure::Degrade) => {
                let streamed = self.stream_local_reply(responder).await;
                return streamed.map_err(refused_locally_too);
            }
        };
        let Some(events) = events else {
            return Err(failures.to_error(None));
        };
        responder.send_all(events).await;
        Ok(())
    }
}

/// The reasons listed here come from an earlier turn, or will hold for the next turn anyway. One
/// that only shadow has escalated would have stayed local.
fn makes_next_turns_sticky(reason: Reason) -> bool {
    !matches!(
        reason,
        Reason::Sticky
            | Reason::Pinned
            | Reason::Images
            | Reason::TooLong
            | Reason::Unproven
            | Reason::Shadow
    )
}
