//! Answers a chat turn: the local model drafts, and the draft is either released whole or replaced by an upstream's reply.

mod draft;
mod history;
mod outlet;
mod stuck;
mod validity;

use std::sync::Arc;

use blake3::Hash;
use futures_util::stream::{self, StreamExt};
use reflexd_chat::{Conversation, Event, Finish, Prompt, Query, Reason, Usage};
use reflexd_wire::{ApiError, Protocol, UNSUPPORTED, Wishes};
use tokio::sync::mpsc;

use self::draft::Draft;
pub(crate) use self::history::Escalations;
pub use self::history::conversation_id;
pub use self::outlet::Assurance;
use self::outlet::Outlet;
use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Asked;
use crate::ledger::Entry;
use crate::upstream::{Failures, Tier, UpstreamReply};
use crate::{Cascade, Events, OnFailure, off_the_runtime};

struct Turn {
    cascade: Arc<Cascade>,
    query: Query,
    conversation: Conversation,
    prompts: Vec<Hash>,
    protocol: Protocol,
    is_streamed: bool,
    gate: Gate,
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
    /// The judge has it. Whatever that says, its probability is no more than this.
    Sound(Asked, f64),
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
        let (gate, prompts) = (Gate::new(&self, wishes, Tier::can_chat)?, history::prompts(&conversation));
        let entry = Entry::of_turn(request, history::id_from(&prompts), gate.first_route());
        let (client, mut events) = mpsc::channel(1);
        let mut outlet = Outlet::new(Arc::clone(&self), entry, client);
        let turn =
            Arc::new(Turn { cascade: self, query, conversation, prompts, protocol, is_streamed, gate, assurance });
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
            out.release(events.clone()).await;
            return Ok(());
        }
        match self.escalate(last_tier.as_deref(), out).await {
            Ok(reply) => {
                // The other reasons are those of an earlier turn, or will hold for the next anyway.
                if !matches!(reason, Reason::Sticky | Reason::Pinned | Reason::Images | Reason::TooLong) {
                    escalations.remember(&self.prompts, reply.tier.name());
                }
                relay(reply, out).await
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
            turn.cascade.drafter.respond(&query, turn.protocol)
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
        // It is judged all the same, which shows what the gate would do.
        self.judge(draft, out).await.ok();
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
                let asked = draft.put_to_the_judge(&turn.cascade, &turn.conversation, turn.protocol.prompt_field())?;
                Ok(Examined::Sound(asked, draft.ceiling()))
            }
        };
        let (asked, ceiling) = match off_the_runtime(examine).await? {
            Examined::Sound(asked, ceiling) => (asked, ceiling),
            Examined::Faulty(fault) => {
                out.entry.route.probability = Some(0.0);
                return Ok(fault);
            }
        };
        let reading = asked.read().await?;
        let probability = reading.distribution.probabilities()[0].min(ceiling);
        out.entry.local += reading.usage;
        (out.entry.route.probability, out.entry.route.label_mass) = (Some(probability), reading.label_mass);
        Ok(self.gate.reason(probability))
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
async fn relay(mut reply: UpstreamReply, out: &mut Outlet) -> Result<(), ApiError> {
    out.entry.route.tier = reply.tier.name().to_owned();
    loop {
        match reply.next().await {
            Ok(events) if events.is_empty() => return Ok(()),
            Ok(events) => out.release(events).await,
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
