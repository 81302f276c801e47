//! Sends a chat turn's events to the client, and writes one ledger entry however the turn ends.

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{ApiError, Event};
use tokio::sync::mpsc;

use super::draft::JudgedDraft;
use crate::cascade::Cascade;
use crate::ledger::{Entry, Outcome};
use crate::upstream::{Bill, Purpose, RequestKind, RequestShape};

pub(super) struct Responder {
    pub(super) entry: Entry,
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

    /// What the last upstream has charged for this reply, or else would have.
    fn upstream_only_usd(&self) -> Option<f64> {
        let usage = self.closing_events.iter().find_map(|event| match event {
            Event::Usage(usage) => Some(*usage),
            _ => None,
        })?;
        let last = self.cascade.last_upstream(RequestKind::Chat)?;
        if self.entry.route.answered_by == last.name() {
            last.estimator.observe(self.shape, Purpose::Answer, usage);
            last.price(usage)
        } else {
            last.price(last.estimator.estimate(self.shape, usage))
        }
    }

    /// Queues the entry at once. The future ends when it is written.
    fn record(&mut self) -> impl Future<Output = ()> + use<> {
        self.entry.upstream_only_usd = self.upstream_only_usd();
        self.entry.charge(self.bill.take());
        self.entry.latency = self.started.elapsed();
        self.is_recorded = true;
        self.cascade.ledger.record(vec![self.entry.clone()])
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
