//! A tier's reply to a chat turn, as it streams in.

use std::sync::Arc;

use futures_util::stream::{BoxStream, StreamExt};
use reflexd_chat::{Conversation, Event, Query};
use reflexd_wire::upstream::{ReplyDecoder, Turn};
use reqwest::Response;
use tokio::time::{Instant, timeout_at};

use super::failure::{Failure, Kind};
use super::order::Order;
use super::{Bill, Ticket, Upstream, transport};

/// Dropping it ends the call.
pub(crate) struct UpstreamReply {
    pub(crate) tier: Arc<Upstream>,
    /// Read, and not yet asked for.
    ready: Vec<Event>,
    /// `None` once the reply is complete, which frees its slot and settles its cost.
    reading: Option<Reading>,
}

struct Reading {
    data: BoxStream<'static, Result<String, Failure>>,
    decoder: ReplyDecoder,
    ticket: Ticket,
}

impl Upstream {
    /// Returns once the reply has begun, or if it `is_held` once it is complete. Until then a failure has cost the client
    /// nothing, and can be made good.
    pub(crate) async fn chat(
        self: &Arc<Self>,
        query: &Query,
        conversation: &Conversation,
        is_held: bool,
        bill: &Bill,
    ) -> Result<UpstreamReply, Failure> {
        let api = self
            .config
            .api()
            .ok_or_else(|| Failure::new(Kind::Refused, "makes only decisions"))?;
        let (sampling, stop) = (&query.stated_sampling, &query.stop);
        let turn = Turn {
            model: None,
            conversation,
            sampling,
            stop,
            max_tokens: query.max_tokens,
            is_chat: true,
        };
        let read = |response, ticket, deadline| async move {
            let mut reply =
                UpstreamReply::open(self, response, api.decoder(turn), ticket, deadline).await?;
            reply.read_on(deadline).await?;
            while is_held && reply.reading.is_some() {
                reply
                    .read_on(Instant::now() + self.config.chat_timeout())
                    .await?;
            }
            Ok(reply)
        };
        self.call(Order::of_turn(self, api, turn, bill)?, bill, read)
            .await
    }
}

impl UpstreamReply {
    async fn open(
        tier: &Arc<Upstream>,
        response: Response,
        mut decoder: ReplyDecoder,
        mut ticket: Ticket,
        deadline: Instant,
    ) -> Result<Self, Failure> {
        let data = if transport::is_json(&response) {
            let body = timeout_at(deadline, transport::read_json(response))
                .await
                .map_err(|_| ticket.charge.timed_out(tier.config.chat_timeout()))??;
            decoder
                .push_whole(&body)
                .map_err(|cause| ticket.charge.failure(cause))?;
            futures_util::stream::empty().boxed()
        } else {
            transport::read_events(response).boxed()
        };
        Ok(Self {
            tier: Arc::clone(tier),
            ready: Vec::new(),
            reading: Some(Reading {
                data,
                decoder,
                ticket,
            }),
        })
    }

    /// What has been read and not yet asked for. Of a reply that was held, that is all of it.
    pub(crate) fn ready(&self) -> &[Event] {
        &self.ready
    }

    /// The next events. The last are `Finished` and `Usage`, and then there are none.
    pub(crate) async fn next(&mut self) -> Result<Vec<Event>, Failure> {
        if self.ready.is_empty() {
            let deadline = Instant::now() + self.tier.config.chat_timeout();
            self.read_on(deadline)
                .await
                .inspect_err(|failure| _ = self.tier.noting(failure.without_upstreams_words()))?;
        }
        Ok(std::mem::take(&mut self.ready))
    }

    /// Reads until there are more events. Keep-alives do not put the deadline off, or a call might never end.
    async fn read_on(&mut self, mut deadline: Instant) -> Result<(), Failure> {
        let Some(Reading {
            data,
            decoder,
            ticket: Ticket { charge, .. },
        }) = &mut self.reading
        else {
            return Ok(());
        };
        let timeout = self.tier.config.chat_timeout();
        while !decoder.is_over() {
            let next = timeout_at(deadline, data.next())
                .await
                .map_err(|_| charge.timed_out(timeout))?;
            let Some(next) = next.transpose()? else { break };
            if decoder.push(&next).map_err(|cause| charge.failure(cause))? {
                deadline = Instant::now() + timeout;
            }
            charge.follow(decoder);
            let events = decoder.take_events();
            if !events.is_empty() {
                self.ready.extend(events);
                self.tier.breaker().began_to_answer();
                return Ok(());
            }
        }
        charge.follow(decoder);
        self.ready
            .extend(decoder.finish().map_err(Failure::passing)?);
        self.ready.push(Event::Usage(charge.usage));
        self.reading = None;
        self.tier.breaker().answered();
        Ok(())
    }
}
