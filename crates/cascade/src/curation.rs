//! Has a model write a run's briefing, with a row of its own in the ledger.

use std::sync::Arc;
use std::time::Instant;

use futures_util::TryStreamExt;
use reflexd_chat::{
    ApiError, Conversation, LOCAL, LocalModel, Prompt, Query, Reason, Reply, Route,
};
use reflexd_wire::{Protocol, RoutingOptions, random_id};

use crate::blocking::run_blocking;
use crate::cascade::Cascade;
use crate::gate::Gate;
use crate::ledger::{Entry, Ledger, Outcome};
use crate::upstream::{Bill, Delivery, Failure, Failures, RequestKind, Upstream};

/// A turn waits for all of these.
const LOCAL_TOKENS: usize = 256;

/// An upstream's limit also covers its hidden reasoning.
const UPSTREAM_TOKENS: usize = 2048;

pub enum CuratorModel {
    Local(Arc<dyn LocalModel>),
    Upstream(String),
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
    /// `routing` is that of the turn which needs the briefing. Dropping the future ends the work.
    pub async fn curate(
        &self,
        request: &str,
        routing: &RoutingOptions,
        model: &CuratorModel,
        prompt: Conversation,
    ) -> (Route, Result<Reply, ApiError>) {
        let tier = match model {
            CuratorModel::Local(_) => LOCAL,
            CuratorModel::Upstream(name) => name,
        };
        let route = Route::new(random_id("dec_"), tier, Reason::Recall);
        let scope = routing.cache_scope();
        let mut booking = Booking {
            ledger: self.ledger.clone(),
            entry: Entry::for_recall(request, &routing.caller.name, route),
            bill: Bill::new(&routing.caller, &scope),
            started: Instant::now(),
            is_recorded: false,
        };

        let reply = match model {
            CuratorModel::Local(model) => write_locally(model, &scope, prompt, &mut booking).await,
            CuratorModel::Upstream(name) => {
                self.write_upstream(name, routing, prompt, &mut booking)
                    .await
            }
        };
        booking.entry.outcome = Outcome::of(&reply);
        booking.record().await;
        (booking.entry.route.clone(), reply)
    }

    /// The gate is that of the same request pinned to the curator, so its policy still holds.
    async fn write_upstream(
        &self,
        name: &str,
        routing: &RoutingOptions,
        prompt: Conversation,
        booking: &mut Booking,
    ) -> Result<Reply, ApiError> {
        let pinned = RoutingOptions {
            model: Some(name.to_owned()),
            ..routing.clone()
        };
        let Gate::Pinned(upstream) = self.gate(&pinned, RequestKind::Chat)? else {
            return Err(ApiError::invalid("model", "The curator is no upstream."));
        };
        let reply = self.ask_curator(&upstream, prompt, &booking.bill).await;
        reply.map_err(|failure| {
            let mut failures = Failures::default();
            failures.push(&upstream, failure);
            failures.to_error(None)
        })
    }

    async fn ask_curator(
        &self,
        upstream: &Arc<Upstream>,
        prompt: Conversation,
        bill: &Bill,
    ) -> Result<Reply, Failure> {
        let query = Query::new(Vec::new(), UPSTREAM_TOKENS);
        let mut reply = upstream
            .chat(&query, &prompt, &self.passbacks, Delivery::Buffered, bill)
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
    scope: &str,
    mut prompt: Conversation,
    booking: &mut Booking,
) -> Result<Reply, ApiError> {
    prompt.thinking = Some(false);
    let mut query = Query::new(vec![Prompt::Chat(Box::new(prompt))], LOCAL_TOKENS);
    query.sampling.temperature = 0.0;
    // In the client's own scope, the curator's prompts would be taken to explain its misses.
    let scope = format!("{scope}\n\0curator");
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
