//! Sends a chat turn's events to the client, and writes it into the ledger however it ends.

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{ApiError, Event};
use tokio::sync::mpsc;

use super::draft::JudgedDraft;
use crate::cascade::Cascade;
use crate::ledger::{Cost, Entry, Outcome};
use crate::upstream::{Bill, Purpose, RequestKind, RequestShape};

pub(super) struct Responder {
    pub(super) entry: Entry,
    /// A turn that is a decision has an entry for each field, in place of its own.
    pub(super) fields: Vec<Entry>,
    pub(super) bill: Bill,
    pub(super) judged_draft: Option<JudgedDraft>,
    shape: RequestShape,
    cascade: Arc<Cascade>,
    client: mpsc::Sender<Result<Event, ApiError>>,
    started: Instant,
    /// `Finished` and `Usage` are held back, since the route must be sent before them.
    closing_events: Vec<Event>,
    is_recorded: bool,
}

impl Responder {
    pub(super) fn new(
        cascade: Arc<Cascade>,
        entry: Entry,
        bill: Bill,
        shape: RequestShape,
        client: mpsc::Sender<Result<Event, ApiError>>,
    ) -> Self {
        Self {
            entry,
            fields: Vec::new(),
            bill,
            judged_draft: None,
            shape,
            cascade,
            client,
            started: Instant::now(),
            closing_events: Vec::new(),
            is_recorded: false,
        }
    }

    pub(super) async fn send(&mut self, event: Event) {
        if matches!(event, Event::Finished { .. } | Event::Usage(_)) {
            self.closing_events.push(event);
        } else {
            self.client.send(Ok(event)).await.ok();
        }
    }

    pub(super) async fn send_all(&mut self, events: Vec<Event>) {
        for event in events {
            self.send(event).await;
        }
    }

    /// The entry is written first, so that whoever has seen the end of a reply can find it in the
    /// ledger.
    pub(super) async fn finish(mut self, result: Result<(), ApiError>) {
        self.entry.outcome = Outcome::of(&result);
        self.record().await;

        if let Err(error) = result {
            self.client.send(Err(error)).await.ok();
            return;
        }
        let routed = Event::Routed(self.entry.route.clone());
        self.client.send(Ok(routed)).await.ok();
        for event in std::mem::take(&mut self.closing_events) {
            self.client.send(Ok(event)).await.ok();
        }
    }

    /// Notes what the last upstream has counted and charged for this reply, or else would have.
    fn price_upstream_only(&mut self) {
        let usage = self.closing_events.iter().find_map(|event| match event {
            Event::Usage(usage) => Some(*usage),
            _ => None,
        });
        let Some(usage) = usage else {
            return;
        };
        let Some(last) = self.cascade.last_upstream(RequestKind::Chat) else {
            return;
        };
        let counted = if self.entry.route.answered_by == last.name() {
            last.estimator.observe(self.shape, Purpose::Answer, usage);
            usage
        } else if self.fields.is_empty() {
            last.estimator.estimate(self.shape, usage)
        } else {
            // What the judge has read says nothing of what the upstream would count.
            last.estimator
                .estimate(self.shape, self.shape.guess_usage())
        };
        self.entry.upstream_only_usd = last.price(counted);
        self.entry.upstream_only_tokens = Some(counted.prompt_tokens + counted.generated_tokens);
    }

    /// Queues the entry at once. The future ends when it is written.
    fn record(&mut self) -> impl Future<Output = ()> + use<> {
        self.price_upstream_only();
        let cost = self.bill.take();
        self.entry.charge(cost);
        self.entry.latency = self.started.elapsed();
        self.is_recorded = true;

        let entries = if self.fields.is_empty() {
            vec![self.entry.clone()]
        } else {
            self.finish_fields(cost)
        };
        self.cascade.ledger.record(entries)
    }

    /// The fields share the turn's outcome, and divide its cost evenly.
    fn finish_fields(&mut self, cost: Cost) -> Vec<Entry> {
        let turn = &mut self.entry;
        let mut fields = std::mem::take(&mut self.fields);
        let count = fields.len();
        for (field, share) in fields.iter_mut().zip(cost.split(count)) {
            field.charge(share);
            field.upstream_only_usd = turn.upstream_only_usd.map(|usd| usd / count as f64);
            field.upstream_only_tokens = turn.upstream_only_tokens;
            field.outcome = turn.outcome;
            field.latency = turn.latency;
            field.route.answered_by.clone_from(&turn.route.answered_by);
            field.route.degraded.clone_from(&turn.route.degraded);

            let name = field.question.clone().unwrap_or_default();
            turn.route.fields.push((name, field.route.clone()));
        }
        fields
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if !self.is_recorded {
            // The client has left, so nobody waits for the write.
            drop(self.record());
        }
    }
}
