//! Keeps a request and its reply as a step of a run, for a server that stores trajectories.

use std::sync::{Arc, Mutex, PoisonError};

use futures_util::{StreamExt, future};
use reflexd_cascade::{Cascade, Meter, conversation_id};
use reflexd_chat::{
    ApiError, Choice, Conversation, Event, Events, LOCAL, Privacy, Reply, RunLabel, Usage,
};
use reflexd_experience::{Answerer, Arrival, Exchange, OpenStep, Outcome};
use reflexd_wire::decisions::DecisionReply;
use reflexd_wire::{RoutingOptions, RunNames};

use super::app::App;
use super::request_context::RequestContext;

/// A request that has been decoded.
pub(super) struct Received<'a> {
    pub(super) path: &'static str,
    pub(super) body: &'a [u8],
    pub(super) routing: &'a RoutingOptions,
    pub(super) privacy: Privacy,
    /// The names in the headers and the URL, which those in the body override.
    pub(super) outer_names: RunNames,
    pub(super) conversation: Option<&'a Conversation>,
}

/// A step that waits for its reply. If it is dropped first, the client has left.
pub(super) struct Recording {
    pub(super) label: RunLabel,
    pub(super) step: Option<OpenStep>,
    exchange: Exchange,
    observed: Arc<Mutex<Observed>>,
    cascade: Arc<Cascade>,
    meter: Meter,
}

#[derive(Default)]
struct Observed {
    reply: Reply,
    drafts: Vec<Choice>,
    /// The chat with its playbook and briefing, and what the ledger calls that.
    prepared: Option<(Conversation, String)>,
}

/// Changes what a recording holds as the prompt, from wherever the work is started.
pub(super) struct PromptRecord(Arc<Mutex<Observed>>);

impl PromptRecord {
    pub(super) fn replace(&self, conversation: &Conversation, scope: &str) {
        let prepared = (conversation.clone(), conversation_id(scope, conversation));
        let mut observed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        observed.prepared = Some(prepared);
    }
}

impl Recording {
    /// Returns `None` if nothing is stored. This belongs on a thread that may block.
    pub(super) fn begin(
        app: &App,
        context: &RequestContext,
        received: Received<'_>,
    ) -> Result<Option<Self>, ApiError> {
        let names = received.routing.names.clone().or(received.outer_names);
        let asks_for_recall = received.routing.recall == Some(true);
        if app.runs.is_none() && names == RunNames::default() && !asks_for_recall {
            return Ok(None);
        }
        let runs = app.require_runs()?;
        if asks_for_recall && received.conversation.is_none() {
            let message = "`reflexd.recall` is only for chat turns, whose prompts can take notes.";
            return Err(ApiError::invalid("reflexd", message));
        }

        let scope = received.routing.cache_scope();
        let chat_id = received
            .conversation
            .map(|chat| conversation_id(&scope, chat));
        let arrival = Arrival {
            request: &context.id,
            key: &context.caller.name,
            scope: &scope,
            salt: &received.routing.cache_salt,
            privacy: received.privacy,
            path: received.path,
            names,
            conversation_id: chat_id.as_ref().unwrap_or(&context.id),
            conversation: received.conversation,
        };
        let Some(step) = runs.begin(arrival)? else {
            return Ok(None);
        };
        context.run.get_or_init(|| step.label().run.clone());

        let body = String::from_utf8_lossy(received.body);
        Ok(Some(Self {
            label: step.label().clone(),
            step: Some(step),
            exchange: Exchange {
                body: body.trim_start_matches('\u{feff}').to_owned(),
                conversation: received.conversation.cloned(),
                ..Exchange::default()
            },
            observed: Arc::default(),
            cascade: Arc::clone(&app.cascade),
            meter: Meter::default(),
        }))
    }

    pub(super) fn meter(&self) -> Meter {
        self.meter.clone()
    }

    pub(super) fn prompt(&self) -> PromptRecord {
        PromptRecord(Arc::clone(&self.observed))
    }

    /// Notes the events as they pass, and takes out those that are only for the record. So the
    /// rest of the server sees what it would see if nothing were stored.
    pub(super) fn observe(&self, events: Events, returns_token_ids: bool) -> Events {
        let observed = Arc::clone(&self.observed);
        let passes = move |event: &Event| {
            let mut observed = observed.lock().unwrap_or_else(PoisonError::into_inner);
            if let Event::Drafted(draft) = event {
                observed.drafts.push(Choice::clone(draft));
                return false;
            }
            observed.reply.absorb(event.clone());
            returns_token_ids || !matches!(event, Event::Prompted { .. } | Event::Sampled { .. })
        };
        let passed =
            events.filter(move |event| future::ready(event.as_ref().map_or(true, &passes)));
        passed.boxed()
    }

    /// Like the other ways to end, this returns once the step is written. `body` is the reply in
    /// the client's protocol.
    pub(super) async fn answered(mut self, body: String) {
        let reply = self.take_observed();
        let routes = Vec::from_iter(&reply.route);
        let answerer = Answerer::new(&routes, |tier| self.cascade.may_learn_from(tier));
        let tier = reply
            .route
            .as_ref()
            .map_or(LOCAL, |route| &route.answered_by);
        self.exchange.token_prices = self.cascade.token_prices(tier, reply.usage.prompt_tokens);
        self.end(Outcome::Answered(answerer), body).await;
    }

    pub(super) async fn decided(mut self, reply: &DecisionReply, body: String) {
        self.exchange.usage = reply.usage;
        let routes: Vec<_> = reply.answers.iter().map(|answer| &answer.route).collect();
        let answerer = Answerer::new(&routes, |tier| self.cascade.may_learn_from(tier));
        self.end(Outcome::Answered(answerer), body).await;
    }

    pub(super) async fn failed(mut self, body: String) {
        self.take_observed();
        let cost_usd = self.meter.usd();
        self.end(Outcome::Failed { cost_usd }, body).await;
    }

    /// Moves the prompt, choices and drafts into the exchange, and returns the rest of the reply.
    fn take_observed(&mut self) -> Reply {
        let mut observed = self.observed.lock().unwrap_or_else(PoisonError::into_inner);
        let Observed {
            mut reply,
            mut drafts,
            prepared,
        } = std::mem::take(&mut *observed);
        if let Some((conversation, id)) = prepared {
            self.exchange.conversation = Some(conversation);
            self.exchange.conversation_id = Some(id);
        }
        // A draft that was kept is the reply.
        drafts.pop_if(|draft| reply.choices.first() == Some(draft));
        self.exchange.choices = std::mem::take(&mut reply.choices);
        self.exchange.drafts = drafts;
        self.exchange.usage = reply.usage;
        if reply.usage == Usage::default() {
            self.exchange.usage = usage_so_far(&self.exchange.choices);
        }
        reply
    }

    async fn end(mut self, outcome: Outcome, body: String) {
        self.exchange.outcome = outcome;
        self.exchange.reply = Some(body);
        if let Some(step) = self.step.take() {
            step.finish(std::mem::take(&mut self.exchange)).await;
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Some(step) = self.step.take() {
            self.take_observed();
            let mut exchange = std::mem::take(&mut self.exchange);
            self.meter.when_final(move |cost_usd| {
                exchange.outcome = Outcome::Cancelled { cost_usd };
                // The client has left, so nobody waits for the write.
                drop(step.finish(exchange));
            });
        }
    }
}

/// Counts the tokens of a local reply that has ended before its usage came.
fn usage_so_far(choices: &[Choice]) -> Usage {
    let mut usage = Usage::default();
    for generation in choices.iter().filter_map(|it| it.generation.as_ref()) {
        usage.prompt_tokens = usage.prompt_tokens.max(generation.prompt.len());
        usage.generated_tokens += generation.tokens.len();
    }
    usage
}
