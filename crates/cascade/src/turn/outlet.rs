//! A chat turn's way out: events to the client, and one entry to the ledger however the turn ends.

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{ApiError, Event};
use tokio::sync::mpsc;

use super::audit::Examinee;
use crate::Cascade;
use crate::ledger::{Entry, Outcome};
use crate::upstream::{Bill, Occasion, Outline};

pub(super) struct Outlet {
    pub(super) entry: Entry,
    pub(super) bill: Bill,
    pub(super) examinee: Option<Examinee>,
    outline: Outline,
    cascade: Arc<Cascade>,
    client: mpsc::Sender<Result<Event, ApiError>>,
    started: Instant,
    /// `Finished` and `Usage`, which wait for the route.
    ending: Vec<Event>,
    is_recorded: bool,
}

impl Outlet {
    pub(super) fn new(
        cascade: Arc<Cascade>,
        entry: Entry,
        bill: Bill,
        outline: Outline,
        client: mpsc::Sender<Result<Event, ApiError>>,
    ) -> Self {
        let started = Instant::now();
        Self {
            entry,
            bill,
            examinee: None,
            outline,
            cascade,
            client,
            started,
            ending: Vec::new(),
            is_recorded: false,
        }
    }

    pub(super) async fn release(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            match event {
                Event::Finished { .. } | Event::Usage(_) => self.ending.push(event),
                _ => drop(self.client.send(Ok(event)).await),
            }
        }
    }

    /// Whoever has seen the end of a reply will find it in the ledger.
    pub(super) async fn close(mut self, outcome: Result<(), ApiError>) {
        self.entry.outcome = if outcome.is_ok() {
            Outcome::Answered
        } else {
            Outcome::Failed
        };
        self.record().await;
        let last = match outcome {
            Ok(()) => std::iter::once(Event::Routed(self.entry.route.clone()))
                .chain(self.ending.drain(..))
                .map(Ok)
                .collect(),
            Err(error) => vec![Err(error)],
        };
        for event in last {
            self.client.send(event).await.ok();
        }
    }

    /// What the last tier has charged for this reply, or else would have.
    fn upstream_only_usd(&self) -> Option<f64> {
        let usage = self.ending.iter().find_map(|event| {
            if let Event::Usage(usage) = event {
                Some(*usage)
            } else {
                None
            }
        })?;
        let last_tier = self.cascade.tiers.iter().rfind(|tier| tier.can_chat())?;
        if self.entry.route.tier == last_tier.name() {
            last_tier.observe(self.outline, Occasion::Answer, usage);
            last_tier.price(usage)
        } else {
            last_tier.price(last_tier.estimate(self.outline, usage))
        }
    }

    fn record(&mut self) -> impl Future<Output = ()> + use<> {
        self.entry.upstream_only_usd = self.upstream_only_usd();
        self.entry.charge(self.bill.take());
        (self.entry.latency, self.is_recorded) = (self.started.elapsed(), true);
        self.cascade.ledger.record(vec![self.entry.clone()])
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        if !self.is_recorded {
            drop(self.record());
        }
    }
}
