//! Sends a chat turn to an upstream, and reads the reply as it streams in.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use reflexd_chat::{Conversation, Event, Query};
use reflexd_wire::upstream::{ReplyDecoder, UpstreamTurn};
use tokio::time::{Instant, timeout_at};

use super::Upstream;
use super::billing::Bill;
use super::call::Attempt;
use super::failure::{Failure, FailureKind};
use super::request::UpstreamRequest;
use super::transport::ResponseBody;

/// When [`Upstream::chat`] returns. Until then the client has seen nothing, so a failure can be
/// made good by a retry or by another upstream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// It returns once the reply has begun.
    Streamed,
    /// It returns once the reply is complete.
    Buffered,
}

/// Dropping a reply ends its call.
pub(crate) struct UpstreamReply {
    pub(crate) upstream: Arc<Upstream>,
    /// The events that have been read, and not yet asked for.
    buffered: Vec<Event>,
    /// This is dropped once the reply is complete, which frees its slot and settles its cost.
    source: Option<Source>,
}

struct Source {
    data: BoxStream<'static, Result<String, Failure>>,
    decoder: ReplyDecoder,
    attempt: Attempt,
}

impl Upstream {
    pub(crate) async fn chat(
        self: &Arc<Self>,
        query: &Query,
        conversation: &Conversation,
        delivery: Delivery,
        bill: &Bill,
    ) -> Result<UpstreamReply, Failure> {
        let Some(api) = self.config.api() else {
            return Err(Failure::new(FailureKind::Refused, "makes only decisions"));
        };
        let turn = UpstreamTurn {
            model: None,
            conversation,
            sampling: &query.stated_sampling,
            stop: &query.stop,
            max_tokens: query.max_tokens,
            is_chat: true,
        };
        let request = UpstreamRequest::from_turn(self, api, turn, bill)?;

        let read =
            |body, attempt| UpstreamReply::open(self, body, api.decoder(turn), attempt, delivery);
        self.call(request, bill, read).await
    }
}

impl UpstreamReply {
    async fn open(
        upstream: &Arc<Upstream>,
        body: ResponseBody,
        mut decoder: ReplyDecoder,
        mut attempt: Attempt,
        delivery: Delivery,
    ) -> Result<Self, Failure> {
        // Some servers answer in one piece, even when they are asked to stream.
        let data = if body.is_json() {
            let json = attempt.read_json(body).await?;
            decoder
                .push_whole(&json)
                .map_err(|cause| attempt.charge.fail(cause))?;
            stream::empty().boxed()
        } else {
            body.events().boxed()
        };

        let deadline = attempt.deadline;
        let mut reply = Self {
            upstream: Arc::clone(upstream),
            buffered: Vec::new(),
            source: Some(Source {
                data,
                decoder,
                attempt,
            }),
        };
        reply.read_more(deadline).await?;
        while delivery == Delivery::Buffered && reply.source.is_some() {
            reply.read_more(reply.next_deadline()).await?;
        }
        Ok(reply)
    }

    /// The events that have been read and not yet asked for. For a buffered reply, that is all.
    pub(crate) fn buffered(&self) -> &[Event] {
        &self.buffered
    }

    /// Returns the next events. The last are `Finished` and `Usage`, and then there are none.
    pub(crate) async fn next(&mut self) -> Result<Vec<Event>, Failure> {
        if self.buffered.is_empty()
            && let Err(failure) = self.read_more(self.next_deadline()).await
        {
            self.upstream.report(&failure.without_upstream_message());
            return Err(failure);
        }
        Ok(std::mem::take(&mut self.buffered))
    }

    fn next_deadline(&self) -> Instant {
        Instant::now() + self.upstream.config.chat_timeout()
    }

    /// Reads until there are more events, or until the reply is complete.
    async fn read_more(&mut self, mut deadline: Instant) -> Result<(), Failure> {
        let Some(Source {
            data,
            decoder,
            attempt,
        }) = &mut self.source
        else {
            return Ok(());
        };

        while !decoder.is_over() {
            let chunk = match timeout_at(deadline, data.next()).await {
                Ok(Some(chunk)) => chunk?,
                Ok(None) => break,
                Err(_) => return Err(attempt.time_out()),
            };
            let is_progress = decoder
                .push(&chunk)
                .map_err(|cause| attempt.charge.fail(cause))?;
            // A keep-alive does not put the deadline off, or a call might never end.
            if is_progress {
                deadline = Instant::now() + attempt.timeout;
            }
            attempt.charge.update(decoder);

            let events = decoder.take_events();
            if !events.is_empty() {
                self.buffered.extend(events);
                self.upstream.breaker().record_output();
                return Ok(());
            }
        }

        attempt.charge.update(decoder);
        let last_events = decoder.finish().map_err(Failure::transient)?;
        self.buffered.extend(last_events);
        self.buffered.push(Event::Usage(attempt.charge.usage));
        self.source = None;
        self.upstream.breaker().record_success();
        Ok(())
    }
}
