//! Has a model write a briefing or a playbook, or the judge choose one. Each such piece of work has
//! a row of its own in the ledger.

use std::sync::Arc;
use std::time::Instant;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use reflexd_chat::{
    ApiError, Conversation, LOCAL, LocalModel, Prompt, Query, Reason, Reply, Route, Usage,
};
use reflexd_wire::decisions::{DecisionRequest, Question};
use reflexd_wire::{Protocol, RoutingOptions, random_id};
use serde_json::json;

use crate::blocking::run_blocking;
use crate::cascade::Cascade;
use crate::gate::Gate;
use crate::ledger::{Entry, Ledger, Outcome};
use crate::upstream::{Bill, Delivery, Failure, Failures, RequestKind, Upstream};

/// An upstream's limit also covers its hidden reasoning, so it is this many times the local one.
const UPSTREAM_ALLOWANCE: usize = 8;

/// Several choices are drawn at this temperature, and a single one greedily.
const VARIETY: f32 = 0.7;

pub enum CuratorModel {
    Local(Arc<dyn LocalModel>),
    Upstream(String),
}

pub struct Commission {
    pub reason: Reason,
    pub prompt: Conversation,
    pub choices: usize,
    /// The limit for each choice of a local model.
    pub max_tokens: usize,
}

/// Writes the entry however the work ends.
struct Booking {
    ledger: Ledger,
    entry: Entry,
    bill: Bill,
    started: Instant,
    is_recorded: bool,
}

impl Cascade {
    /// `routing` is that of the request which needs the text. Dropping the future ends the work.
    pub async fn curate(
        &self,
        request: &str,
        routing: &RoutingOptions,
        model: &CuratorModel,
        commission: Commission,
    ) -> (Route, Result<Reply, ApiError>) {
        let tier = match model {
            CuratorModel::Local(_) => LOCAL,
            CuratorModel::Upstream(name) => name,
        };
        let mut booking = self.book(request, routing, tier, commission.reason);
        let reply = match model {
            CuratorModel::Local(model) => {
                write_locally(model, routing, commission, &mut booking).await
            }
            CuratorModel::Upstream(name) => {
                self.write_upstream(name, routing, &commission, &booking.bill)
                    .await
            }
        };
        booking.entry.outcome = Outcome::of(&reply);
        booking.record().await;
        (booking.entry.route.clone(), reply)
    }

    /// Returns the judge's likeliest option. The options are new each time, so nothing is learned
    /// from this, and it never escalates.
    pub async fn choose_playbook(
        self: &Arc<Self>,
        request: &str,
        routing: &RoutingOptions,
        state: &str,
        question: Question,
    ) -> Result<(usize, Usage), ApiError> {
        let mut booking = self.book(request, routing, LOCAL, Reason::Playbook);
        let decision = DecisionRequest {
            state: state.into(),
            state_json: json!(state).to_string().into(),
            questions: vec![Arc::new(question)],
            routing: routing.clone(),
        };
        let cascade = Arc::clone(self);
        let ask = move || cascade.judge.ask_all(&decision, "messages").remove(0);
        let judgement = async { run_blocking(ask).await?.wait().await }.await;

        booking.entry.outcome = Outcome::of(&judgement);
        let judgement = judgement?;
        booking.entry.local = judgement.usage;
        booking.record().await;
        Ok((judgement.distribution.mode(), judgement.usage))
    }

    fn book(&self, request: &str, routing: &RoutingOptions, tier: &str, reason: Reason) -> Booking {
        let route = Route::new(random_id("dec_"), tier, reason);
        Booking {
            ledger: self.ledger.clone(),
            entry: Entry::for_curation(request, &routing.caller.name, route),
            bill: Bill::new(&routing.caller, &routing.cache_scope()),
            started: Instant::now(),
            is_recorded: false,
        }
    }

    /// The gate is that of the same request pinned to the curator, so its policy still holds.
    async fn write_upstream(
        &self,
        name: &str,
        routing: &RoutingOptions,
        commission: &Commission,
        bill: &Bill,
    ) -> Result<Reply, ApiError> {
        let pinned = RoutingOptions {
            model: Some(name.to_owned()),
            ..routing.clone()
        };
        let Gate::Pinned(upstream) = self.gate(&pinned, RequestKind::Chat)? else {
            return Err(ApiError::invalid("model", "The curator is no upstream."));
        };
        let ask = || self.ask_curator(&upstream, commission, bill);
        let mut whole = ask().await.map_err(|failure| {
            let mut failures = Failures::default();
            failures.push(&upstream, failure);
            failures.to_error(None)
        })?;

        // The first call has put the prompt into the upstream's cache.
        let others = join_all((1..commission.choices).map(|_| ask())).await;
        for other in others.into_iter().flatten() {
            whole.choices.extend(other.choices);
            whole.usage += other.usage;
        }
        Ok(whole)
    }

    async fn ask_curator(
        &self,
        upstream: &Arc<Upstream>,
        commission: &Commission,
        bill: &Bill,
    ) -> Result<Reply, Failure> {
        let query = Query::new(Vec::new(), UPSTREAM_ALLOWANCE * commission.max_tokens);
        let prompt = &commission.prompt;
        let mut reply = upstream
            .chat(&query, prompt, &self.passbacks, Delivery::Buffered, bill)
            .await?;
        let mut whole = Reply::default();
        for event in reply.next().await? {
            whole.absorb(event);
        }
        Ok(whole)
    }
}

async fn write_locally(
    model: &Arc<dyn LocalModel>,
    routing: &RoutingOptions,
    commission: Commission,
    booking: &mut Booking,
) -> Result<Reply, ApiError> {
    let mut prompt = commission.prompt;
    prompt.thinking = Some(false);
    let mut query = Query::new(vec![Prompt::Chat(Box::new(prompt))], commission.max_tokens);
    query.choices = commission.choices;
    query.sampling.temperature = if query.choices > 1 { VARIETY } else { 0.0 };
    // In the client's own scope, the curator's prompts would be taken to explain its misses.
    let scope = format!("{}\n\0curator", routing.cache_scope());
    let model = Arc::clone(model);
    let start = move || model.respond(&query, &scope, Protocol::Chat.field_names());

    let mut events = run_blocking(start).await?;
    let mut whole = Reply::default();
    while let Some(event) = events.try_next().await? {
        whole.absorb(event);
    }
    booking.entry.local = whole.usage;
    Ok(whole)
}

impl Booking {
    /// Queues the entry at once. The future ends when it is written.
    fn record(&mut self) -> impl Future<Output = ()> + use<> {
        self.is_recorded = true;
        self.entry.charge(self.bill.take());
        self.entry.latency = self.started.elapsed();
        self.ledger.record(vec![self.entry.clone()])
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        if !self.is_recorded {
            // The client has left, so nobody waits for the write.
            drop(self.record());
        }
    }
}
