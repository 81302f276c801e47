//! Answers a chat turn: the local model drafts, and the draft is either released whole or replaced by an upstream's reply.

mod audit;
mod draft;
mod history;
mod outlet;
mod relay;
mod stuck;
mod validity;

use std::sync::Arc;

use blake3::Hash;
use futures_util::stream::{self, StreamExt};
use reflexd_chat::{
    ApiError, Conversation, Event, Events, Finish, Prompt, Query, Reason, UNSUPPORTED, Usage,
};
use reflexd_wire::{Caller, Protocol, Wishes};
use tokio::sync::mpsc;

use self::audit::Examinee;
use self::draft::Draft;
pub(crate) use self::history::Escalations;
pub use self::history::conversation_id;
use self::outlet::Outlet;
use crate::gate::{Gate, reason_for_refusal};
use crate::judge::Asked;
use crate::learn::{Briefing, Features};
use crate::ledger::Entry;
use crate::upstream::{Bill, Failures, Outline, Upstream};
use crate::{Cascade, OnFailure, off_the_runtime};

struct Turn {
    cascade: Arc<Cascade>,
    query: Query,
    conversation: Conversation,
    prompts: Vec<Hash>,
    protocol: Protocol,
    is_streamed: bool,
    gate: Gate,
    caller: Arc<Caller>,
    cache_salt: String,
    cache_scope: String,
}

/// What is left to fall back on, should no upstream answer.
enum Fallback {
    /// A whole reply, ending included.
    Draft(Vec<Event>),
    /// The same, but invalid or looping.
    Unsound(Vec<Event>),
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

/// A reply that the client's own limit has cut says so itself, and an upstream's would be cut as well.
fn is_unsound(reason: Reason) -> bool {
    matches!(reason, Reason::Invalid | Reason::Looping)
}

fn unsupported(field: &str, why: &str) -> ApiError {
    let message = format!("`{field}` is not supported: {why}. The model `local` can.");
    ApiError {
        code: Some(UNSUPPORTED),
        ..ApiError::invalid(field, message)
    }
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
    ) -> Result<Events, ApiError> {
        let conversation = match &query.prompts[..] {
            [Prompt::Chat(_)] if query.choices > 1 => {
                Err(unsupported("n", "the cascade cannot give several replies"))
            }
            [Prompt::Chat(_)] if query.sampling.logprobs.is_some() => {
                Err(unsupported("logprobs", "the cascade cannot give them"))
            }
            [Prompt::Chat(conversation)] => Ok(Conversation::clone(conversation)),
            _ => Err(unsupported(
                "model",
                "the cascade cannot continue a bare prompt",
            )),
        }?;
        let cache_scope = wishes.cache_scope();
        let (gate, prompts) = (
            Gate::new(&self, wishes, Upstream::can_chat)?,
            history::prompts(&cache_scope, &conversation),
        );
        let entry = Entry::of_turn(
            request,
            &wishes.caller.name,
            history::id_from(&prompts),
            gate.first_route(),
        );
        let (client, mut events) = mpsc::channel(1);
        let bill = Bill::new(&wishes.caller, &cache_scope);
        let mut outlet = Outlet::new(
            Arc::clone(&self),
            entry,
            bill,
            Outline::of_turn(&conversation),
            client,
        );
        let turn = Arc::new(Turn {
            cascade: self,
            query,
            conversation,
            prompts,
            protocol,
            is_streamed,
            gate,
            caller: Arc::clone(&wishes.caller),
            cache_salt: wishes.cache_salt.clone(),
            cache_scope,
        });
        let work = stream::once(async move {
            let outcome = turn.answer(&mut outlet).await;
            outlet.close(outcome).await;
        });
        // The work is polled as part of the stream, and not spawned, so that it is dropped with it.
        Ok(stream::select(
            work.filter_map(async |()| None),
            stream::poll_fn(move |context| events.poll_recv(context)),
        )
        .boxed())
    }
}

impl Turn {
    async fn answer(self: &Arc<Self>, out: &mut Outlet) -> Result<(), ApiError> {
        let Cascade {
            options,
            escalations,
            ..
        } = &*self.cascade;
        let last_tier = escalations.tier_within(&self.prompts, options.sticky_turns);
        let (reason, fallback) = match &self.gate {
            Gate::Shut(_) => return self.answer_locally(out).await,
            Gate::Pinned(_) => (Reason::Pinned, Fallback::Undrafted),
            _ if self.conversation.images().next().is_some() => {
                (Reason::Images, Fallback::Undrafted)
            }
            _ if last_tier.is_some() => (Reason::Sticky, Fallback::Undrafted),
            _ if stuck::is_stuck(&self.conversation.messages) => {
                (Reason::Stuck, Fallback::Undrafted)
            }
            _ => self
                .draft(out)
                .await
                .unwrap_or_else(|error| (reason_for_refusal(&error), Fallback::Refusal(error))),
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
                    Reason::Sticky
                        | Reason::Pinned
                        | Reason::Images
                        | Reason::TooLong
                        | Reason::Unproven
                ) {
                    escalations.remember(&self.prompts, reply.tier.name());
                }
                let is_teachers = self.gate.is_teacher(&reply.tier);
                out.entry.route.has_certificate &= is_teachers;
                let reference = self.relay(reply, out).await?.filter(|_| is_teachers);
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
            let mut query = Query {
                max_tokens,
                ..turn.query.clone()
            };
            query.sampling.logprobs = Some(0);
            turn.cascade
                .drafter
                .respond(&query, &turn.cache_scope, turn.protocol.field_names())
        };
        off_the_runtime(start).await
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

    /// Writes a reply that nobody sees yet. It stops early if it loops.
    async fn write(
        self: &Arc<Self>,
        max_tokens: usize,
        out: &mut Outlet,
    ) -> Result<(Draft, Vec<Event>), ApiError> {
        let mut events = self.start(Some(max_tokens)).await?;
        let mut draft = Draft::default();
        let mut held = Vec::new();
        while !draft.is_looping
            && let Some(event) = events.next().await
        {
            held.extend(draft.absorb(event?));
        }
        out.entry.local += Usage {
            generated_tokens: draft.len(),
            ..draft.reply.usage
        };
        Ok((draft, held))
    }

    /// Writes a draft, and says whether it may stand.
    async fn draft(self: &Arc<Self>, out: &mut Outlet) -> Result<(Reason, Fallback), ApiError> {
        let (asked, most) = (
            self.query.max_tokens.unwrap_or(usize::MAX),
            self.cascade.options.draft_tokens,
        );
        let (draft, held) = self.write(asked.min(most), out).await?;
        if asked == 0 {
            // The client only wanted its prompt cached.
            return Ok((Reason::Confident, Fallback::Draft(held)));
        }
        let was_cut_short = draft.is_looping
            || (draft.finish() == Some(&Finish::Length) && draft.len() == most && most < asked);
        let reason = self
            .judge(draft, out)
            .await
            .unwrap_or_else(|error| reason_for_refusal(&error));
        let fallback = match reason {
            _ if was_cut_short => Fallback::Undrafted,
            _ if is_unsound(reason) => Fallback::Unsound(held),
            _ => Fallback::Draft(held),
        };
        Ok((reason, fallback))
    }

    /// A whole reply, if the local model can write one that is sound.
    async fn write_soundly(
        self: &Arc<Self>,
        out: &mut Outlet,
    ) -> Result<Option<Vec<Event>>, ApiError> {
        let (draft, held) = self
            .write(self.query.max_tokens.unwrap_or(usize::MAX), out)
            .await?;
        let turn = Arc::clone(self);
        let fault = off_the_runtime(move || Ok(draft.fault(&turn.conversation))).await?;
        Ok(Some(held).filter(|_| !fault.is_some_and(is_unsound)))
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
        let Cascade {
            learner, drafter, ..
        } = &*self.cascade;
        let class = self
            .cascade
            .class(&self.caller.scope, &self.gate, Upstream::can_chat);
        let mut briefing = learner
            .as_ref()
            .map(|learner| learner.brief_on_draft(class, drafter.name()));
        if let Some(briefing) = &mut briefing {
            briefing.label(&mut out.entry);
            briefing.score(Features {
                judged: vec![judged, 1.0 - judged],
                ..reading.features()
            });
        }
        let probability = briefing
            .as_ref()
            .and_then(Briefing::probability)
            .unwrap_or(judged);
        let route = &mut out.entry.route;
        let is_kept = self.gate.admit(probability, briefing.as_ref(), route);
        // Feedback is about the reply that the client saw, so it must not find a draft that was replaced.
        let id = if is_kept {
            route.id.clone()
        } else {
            format!("{}_draft", route.id)
        };
        let draft = draft.choice().cloned().unwrap_or_default();
        out.examinee = briefing.map(|briefing| Examinee {
            pupil: briefing.enrol(&id, is_kept),
            draft,
        });
        Ok(route.reason)
    }

    async fn fall_back(
        self: &Arc<Self>,
        fallback: Fallback,
        failures: &Failures,
        out: &mut Outlet,
    ) -> Result<(), ApiError> {
        out.entry.route.degraded = Some(failures.to_string());
        let is_pinned = matches!(self.gate, Gate::Pinned(_));
        let on_failure = if is_pinned {
            OnFailure::Error
        } else {
            self.cascade.options.on_failure
        };
        let refused = |refusal| failures.error(Some(refusal));
        let events = match (fallback, on_failure) {
            (Fallback::Refusal(refusal), _) => return Err(refused(refusal)),
            (_, OnFailure::Error) | (Fallback::Unsound(_), OnFailure::Auto) => None,
            (Fallback::Draft(events) | Fallback::Unsound(events), _) => Some(events),
            (Fallback::Undrafted, OnFailure::Auto) => {
                self.write_soundly(out).await.map_err(refused)?
            }
            (Fallback::Undrafted, OnFailure::Degrade) => {
                return self.answer_locally(out).await.map_err(refused);
            }
        };
        out.release(events.ok_or_else(|| failures.error(None))?)
            .await;
        Ok(())
    }
}
