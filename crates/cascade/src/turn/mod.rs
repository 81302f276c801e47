//! Answers a chat turn: the local model drafts, and the draft is either released whole or replaced by an upstream's reply.

mod audit;
mod draft;
mod history;
mod outlet;
mod stuck;
mod validity;

use std::sync::Arc;

use blake3::Hash;
use futures_util::stream::{self, StreamExt};
use reflexd_chat::{Choice, Conversation, Event, Finish, Prompt, Query, Reason, Reply, Usage};
use reflexd_wire::{ApiError, Caller, Protocol, UNSUPPORTED, Wishes};
use tokio::sync::mpsc;

use self::audit::Examinee;
use self::draft::Draft;
pub(crate) use self::history::Escalations;
pub use self::history::conversation_id;
pub use self::outlet::Assurance;
use self::outlet::Outlet;
use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Asked;
use crate::learn::{Briefing, Features, Subject};
use crate::ledger::Entry;
use crate::upstream::{Bill, Failures, Tier, UpstreamReply};
use crate::{Cascade, Events, OnFailure, off_the_runtime};

struct Turn {
    cascade: Arc<Cascade>,
    query: Query,
    conversation: Conversation,
    prompts: Vec<Hash>,
    protocol: Protocol,
    is_streamed: bool,
    gate: Gate,
    caller: Arc<Caller>,
    cache_scope: String,
    assurance: Assurance,
}

/// What is left to fall back on, should no upstream answer.
enum Fallback {
    /// A whole reply, ending included.
    Draft(Vec<Event>),
    /// The local model has yet to write a whole reply.
    Undrafted,
    /// It cannot.
    Refusal(ApiError),
}

enum Examined {
    Faulty(Reason),
    /// The judge has been asked about it.
    Sound(Asked, Box<Draft>),
}

fn unsupported(field: &str, why: &str) -> ApiError {
    let message = format!("`{field}` is not supported: {why}. The model `local` can.");
    ApiError { code: Some(UNSUPPORTED), ..ApiError::invalid(field, message) }
}

impl Cascade {
    /// For a request whose model is one of [`Cascade::models`]. Dropping the events ends all its work, an upstream's too.
    pub fn respond(
        self: Arc<Self>,
        request: &str,
        query: Query,
        wishes: &Wishes,
        protocol: Protocol,
        is_streamed: bool,
        assurance: Assurance,
    ) -> Result<Events, ApiError> {
        let conversation = match &query.prompts[..] {
            [Prompt::Chat(_)] if query.choices > 1 => Err(unsupported("n", "the cascade cannot give several replies")),
            [Prompt::Chat(_)] if query.sampling.logprobs.is_some() => {
                Err(unsupported("logprobs", "the cascade cannot give them"))
            }
            [Prompt::Chat(conversation)] => Ok(Conversation::clone(conversation)),
            _ => Err(unsupported("model", "the cascade cannot continue a bare prompt")),
        }?;
        let cache_scope = wishes.cache_scope();
        let (gate, prompts) =
            (Gate::new(&self, wishes, Tier::can_chat)?, history::prompts(&cache_scope, &conversation));
        let entry = Entry::of_turn(request, &wishes.caller.name, history::id_from(&prompts), gate.first_route());
        let (client, mut events) = mpsc::channel(1);
        let mut outlet = Outlet::new(Arc::clone(&self), entry, Bill::new(&wishes.caller, &cache_scope), client);
        let turn = Arc::new(Turn {
            cascade: self,
            query,
            conversation,
            prompts,
            protocol,
            is_streamed,
            gate,
            caller: Arc::clone(&wishes.caller),
            cache_scope,
            assurance,
        });
        let work = stream::once(async move {
            let outcome = turn.answer(&mut outlet).await;
            outlet.close(outcome).await;
        });
        // The work is polled as part of the stream, and not spawned, so that it is dropped with it.
        Ok(stream::select(work.filter_map(async |()| None), stream::poll_fn(move |context| events.poll_recv(context)))
            .boxed())
    }
}

impl Turn {
    async fn answer(self: &Arc<Self>, out: &mut Outlet) -> Result<(), ApiError> {
        let Cascade { options, escalations, .. } = &*self.cascade;
        let last_tier = escalations.tier_within(&self.prompts, options.sticky_turns);
        let (reason, fallback) = match &self.gate {
            Gate::Shut(_) => return self.answer_locally(out).await,
            Gate::Pinned(_) => (Reason::Pinned, Fallback::Undrafted),
            _ if self.conversation.images().next().is_some() => (Reason::Images, Fallback::Undrafted),
            _ if last_tier.is_some() => (Reason::Sticky, Fallback::Undrafted),
            _ if stuck::is_stuck(&self.conversation.messages) => (Reason::Stuck, Fallback::Undrafted),
            _ => self.draft(out).await.unwrap_or_else(|error| (reason_for_refusal(&error), Fallback::Refusal(error))),
        };
        out.entry.route.reason = reason;
        if let (Reason::Confident, Fallback::Draft(events)) = (reason, &fallback) {
            self.audit(None, out);
            out.release(events.clone()).await;
            return Ok(());
        }
        match self.escalate(last_tier.as_deref(), out).await {
            Ok(reply) => {
                // The other reasons are those of an earlier turn, or will hold for the next anyway.
                if !matches!(
                    reason,
                    Reason::Sticky | Reason::Pinned | Reason::Images | Reason::TooLong | Reason::Unproven
                ) {
                    escalations.remember(&self.prompts, reply.tier.name());
                }
                let is_teachers = self.gate.is_teacher(&reply.tier);
                out.entry.route.has_certificate &= is_teachers;
                let reference = relay(reply, out).await?.filter(|_| is_teachers);
                self.audit(reference, out);
                Ok(())
            }
            Err(failures) => self.fall_back(fallback, &failures, out).await,
        }
    }

    /// Starts the local model, which also reports how likely each token was.
    async fn start(self: &Arc<Self>, max_tokens: Option<usize>) -> Result<Events, ApiError> {
        let turn = Arc::clone(self);
        let start = move || {
            let mut query = Query { max_tokens, ..turn.query.clone() };
            query.sampling.logprobs = Some(0);
            turn.cascade.drafter.respond(&query, &turn.cache_scope, turn.protocol)
        };
        let events = off_the_runtime(start).await?;
        if self.gate.tiers().is_empty() || self.cascade.options.on_failure == OnFailure::Degrade {
            self.assurance.give();
        }
        Ok(events)
    }

    /// No verdict could replace this reply, so it is released as it is written.
    async fn answer_locally(self: &Arc<Self>, out: &mut Outlet) -> Result<(), ApiError> {
        let (mut events, mut draft) = (self.start(self.query.max_tokens).await?, Draft::default());
        while let Some(event) = events.next().await {
            out.release(draft.absorb(event?)).await;
        }
        out.entry.local += draft.reply.usage;
        if let Gate::Shut(_) = self.gate {
            // It is judged all the same, which shows what the gate would do.
            self.judge(draft, out).await.ok();
        }
        Ok(())
    }

    /// Writes a reply that nobody sees yet, and says whether it may stand.
    async fn draft(self: &Arc<Self>, out: &mut Outlet) -> Result<(Reason, Fallback), ApiError> {
        let (asked, most) = (self.query.max_tokens.unwrap_or(usize::MAX), self.cascade.options.draft_tokens);
        let (mut events, mut draft, mut held) =
            (self.start(Some(asked.min(most))).await?, Draft::default(), Vec::new());
        while !draft.is_looping
            && let Some(event) = events.next().await
        {
            held.extend(draft.absorb(event?));
        }
        drop(events);
        out.entry.local += Usage { generated_tokens: draft.len(), ..draft.reply.usage };
        if asked == 0 {
            // The client only wanted its prompt cached.
            return Ok((Reason::Confident, Fallback::Draft(held)));
        }
        let was_cut_short =
            draft.is_looping || (draft.finish() == Some(&Finish::Length) && draft.len() == most && most < asked);
        let reason = self.judge(draft, out).await.unwrap_or_else(|error| reason_for_refusal(&error));
        Ok((reason, if was_cut_short { Fallback::Undrafted } else { Fallback::Draft(held) }))
    }

    async fn judge(self: &Arc<Self>, draft: Draft, out: &mut Outlet) -> Result<Reason, ApiError> {
        let turn = Arc::clone(self);
        let examine = move || match draft.fault(&turn.conversation) {
            Some(fault) => Ok(Examined::Faulty(fault)),
            None => {
                let asked = draft.put_to_the_judge(
                    &turn.cascade,
                    &turn.conversation,
                    &turn.cache_scope,
                    turn.protocol.prompt_field(),
                )?;
                Ok(Examined::Sound(asked, draft.into()))
            }
        };
        let (asked, draft) = match off_the_runtime(examine).await? {
            Examined::Sound(asked, draft) => (asked, draft),
            Examined::Faulty(fault) => {
                out.entry.route.probability = Some(0.0);
                return Ok(fault);
            }
        };
        let reading = asked.read().await?;
        out.entry.local += reading.usage;
        out.entry.route.label_mass = reading.label_mass;
        let judged = reading.distribution.probabilities()[0].min(draft.ceiling());
        let Cascade { learner, drafter, .. } = &*self.cascade;
        let class = self.cascade.class(&self.caller.scope, &self.gate, Tier::can_chat);
        let mut briefing = learner.as_ref().map(|learner| learner.brief(class, Subject::of_drafts(drafter.name())));
        if let Some(briefing) = &mut briefing {
            briefing.label(&mut out.entry);
            briefing.score(Features { judged: vec![judged, 1.0 - judged], ..reading.features() });
        }
        let probability = briefing.as_ref().and_then(Briefing::probability).unwrap_or(judged);
        let route = &mut out.entry.route;
        let is_kept = self.gate.admit(probability, briefing.as_ref().and_then(Briefing::bar), route);
        // Feedback is about the reply that the client saw, so it must not find a draft that was replaced.
        let id = if is_kept { route.id.clone() } else { format!("{}_draft", route.id) };
        let draft = draft.choice().cloned().unwrap_or_default();
        out.examinee = briefing.map(|briefing| Examinee { pupil: briefing.enrol(&id, is_kept), draft });
        Ok(route.reason)
    }

    /// The first tier whose reply begins. One that has this conversation in its cache is asked before the others.
    async fn escalate(&self, last_tier: Option<&str>, out: &Outlet) -> Result<UpstreamReply, Failures> {
        let (mut tiers, mut failures) = (self.gate.tiers().to_vec(), Failures::default());
        tiers.sort_by_key(|tier| Some(tier.name()) != last_tier);
        for tier in tiers {
            match tier.chat(&self.query, &self.conversation, !self.is_streamed, &out.bill).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failures.push(&tier, failure),
            }
        }
        Err(failures)
    }

    async fn fall_back(
        self: &Arc<Self>,
        fallback: Fallback,
        failures: &Failures,
        out: &mut Outlet,
    ) -> Result<(), ApiError> {
        out.entry.route.degraded = Some(failures.to_string());
        let may_degrade =
            self.cascade.options.on_failure == OnFailure::Degrade && !matches!(self.gate, Gate::Pinned(_));
        match fallback {
            Fallback::Refusal(refusal) => Err(failures.error(Some(refusal))),
            _ if !may_degrade => Err(failures.error(None)),
            Fallback::Undrafted => self.answer_locally(out).await.map_err(|refusal| failures.error(Some(refusal))),
            Fallback::Draft(events) => {
                out.release(events).await;
                Ok(())
            }
        }
    }
}

/// The client has part of this reply by the time that it could fail, so no other can take its place.
///
/// Returns the whole of it if there is a draft to compare it with.
async fn relay(mut reply: UpstreamReply, out: &mut Outlet) -> Result<Option<Choice>, ApiError> {
    out.entry.route.tier = reply.tier.name().to_owned();
    let mut whole = Reply::default();
    loop {
        match reply.next().await {
            Ok(events) if events.is_empty() => return Ok(whole.choices.pop()),
            Ok(events) => {
                if out.examinee.is_some() {
                    events.iter().for_each(|event| whole.absorb(event.clone()));
                }
                out.release(events).await;
            }
            Err(failure) => {
                let mut failures = Failures::default();
                failures.push(&reply.tier, failure);
                out.entry.route.degraded = Some(failures.to_string());
                return Err(ApiError {
                    message: format!("The reply is incomplete: {failures}."),
                    ..failures.error(None)
                });
            }
        }
    }
}
