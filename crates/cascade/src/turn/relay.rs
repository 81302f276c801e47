//! Gets a reply from an upstream, and passes it on.

use reflexd_chat::{ApiError, Choice, Event, Finish, Reply};

use super::outlet::Outlet;
use super::{Turn, validity};
use crate::off_the_runtime;
use crate::upstream::{Failure, Failures, Upstream, UpstreamReply};

/// The client has part of this reply, so no other can take its place.
fn failed(tier: &Upstream, failure: Failure, verdict: &str, out: &mut Outlet) -> ApiError {
    let mut for_the_ledger = Failures::default();
    for_the_ledger.push(tier, failure.without_upstreams_words());
    out.entry.route.degraded = Some(for_the_ledger.to_string());
    let mut failures = Failures::default();
    failures.push(tier, failure);
    ApiError {
        message: format!("The reply is {verdict}: {failures}."),
        ..failures.error(None)
    }
}

fn absorb(whole: &mut Reply, events: &[Event]) {
    for event in events {
        whole.absorb(event.clone());
    }
}

impl Turn {
    /// The first tier whose reply begins. One that has this conversation in its cache is asked before the others.
    pub(super) async fn escalate(
        &self,
        last_tier: Option<&str>,
        out: &Outlet,
    ) -> Result<UpstreamReply, Failures> {
        let mut tiers = self.gate.tiers().to_vec();
        tiers.sort_by_key(|tier| Some(tier.name()) != last_tier);
        let mut failures = Failures::default();
        for tier in tiers {
            let ask = async {
                let reply = tier
                    .chat(
                        &self.query,
                        &self.conversation,
                        !self.is_streamed,
                        &out.bill,
                    )
                    .await?;
                if !self.is_streamed && self.conversation.answer_schema.is_some() {
                    let mut whole = Reply::default();
                    absorb(&mut whole, reply.ready());
                    self.check_answer(&whole).await?;
                }
                Ok(reply)
            };
            match ask.await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failures.push(&tier, failure),
            }
        }
        Err(failures)
    }

    /// Returns the whole reply if there is a draft to compare it with.
    pub(super) async fn relay(
        &self,
        mut reply: UpstreamReply,
        out: &mut Outlet,
    ) -> Result<Option<Choice>, ApiError> {
        out.entry.route.tier = reply.tier.name().to_owned();
        let is_unchecked = self.is_streamed && self.conversation.answer_schema.is_some();
        let mut whole = Reply::default();
        loop {
            let events = reply
                .next()
                .await
                .map_err(|failure| failed(&reply.tier, failure, "incomplete", out))?;
            if events.is_empty() {
                break;
            }
            if is_unchecked || out.examinee.is_some() {
                absorb(&mut whole, &events);
            }
            out.release(events).await;
        }
        if is_unchecked {
            self.check_answer(&whole)
                .await
                .map_err(|failure| failed(&reply.tier, failure, "invalid", out))?;
        }
        Ok(whole.choices.pop())
    }

    /// No grammar holds an upstream, and some ignore a schema or get it only in words.
    async fn check_answer(&self, whole: &Reply) -> Result<(), Failure> {
        let finished = whole
            .choices
            .first()
            .filter(|choice| choice.finish == Some(Finish::Stop));
        let Some((choice, schema)) = finished.zip(self.conversation.answer_schema.clone()) else {
            return Ok(());
        };
        let answer = choice.text.clone();
        match off_the_runtime(move || Ok(validity::breaks_its_schema(&answer, &schema))).await {
            Ok(true) => Err(Failure::bad_answer(
                "answered with JSON that breaks the schema",
            )),
            Ok(false) | Err(_) => Ok(()),
        }
    }
}
