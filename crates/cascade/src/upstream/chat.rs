//! Sends a chat turn to an upstream, and reads the reply as it streams in.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use reflexd_chat::{Conversation, Event, Query, Reply, Usage};
use reflexd_wire::upstream::{Api, Lesson, LimitName, ReplyDecoder, UpstreamTurn};
use tokio::time::{Instant, timeout_at};

use super::Upstream;
use super::billing::Bill;
use super::call::Attempt;
use super::corrections::Correction;
use super::failure::{Failure, FailureKind};
use super::liveness::{LastHeard, Liveness};
use super::passback_memory::{PassbackMemory, Recall};
use super::transport::ResponseBody;
use super::turn_request::{AskedInWords, TurnRequest};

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
    /// All that has been read.
    whole: Reply,
    bill: Bill,
    /// This is dropped once the reply is complete, which frees its slot and settles its cost.
    source: Option<Source>,
}

struct Source {
    data: BoxStream<'static, Result<String, Failure>>,
    liveness: Liveness,
    attempt: Attempt,
    reading: Reading,
}

/// What reading a reply needs to know of its request.
struct Reading {
    decoder: ReplyDecoder,
    recall: Recall,
    asked_in_words: AskedInWords,
    /// The length limit, if it was sent under a name that some servers silently ignore.
    ignorable_limit: Option<usize>,
}

impl Upstream {
    pub(crate) async fn chat(
        self: &Arc<Self>,
        query: &Query,
        conversation: &Conversation,
        memory: &Arc<PassbackMemory>,
        delivery: Delivery,
        bill: &Bill,
    ) -> Result<UpstreamReply, Failure> {
        let Some(dialect) = &self.dialect else {
            return Err(Failure::new(FailureKind::Refused, "makes only decisions"));
        };
        let mut recall = Recall::new(memory, &bill.cache_salt, &dialect.origin);
        let turn = UpstreamTurn {
            model: None,
            conversation: &recall.restore(conversation),
            sampling: &query.stated_sampling,
            stop: &query.stop,
            max_tokens: query.max_tokens,
            is_chat: true,
        };
        let mut request = TurnRequest::new(self, dialect, turn, bill);
        if let Some(unread) = request.unread_input() {
            let cause = format!("cannot read `{}`", unread.field);
            let mut failure = Failure::new(FailureKind::Refused, cause);
            failure.attachment = Some(unread.kind);
            return Err(failure);
        }

        let read = |body, attempt, request: &TurnRequest<'_>| {
            let may_ignore_limit = self.config.provider.is_none()
                && request.dialect.api == Api::Chat
                && request.dialect.limit_name == LimitName::MaxCompletionTokens;
            let reading = Reading {
                decoder: request.decoder(),
                recall: recall.clone(),
                asked_in_words: request.asked_in_words(),
                ignorable_limit: request.max_output_tokens().filter(|_| may_ignore_limit),
            };
            UpstreamReply::open(self, body, attempt, reading, delivery)
        };
        let reply = match self.call(&mut request, bill, read).await {
            Ok(reply) => reply,
            Err(mut failure) => {
                failure.attachment = request.input_named_in(&failure.cause);
                return Err(failure);
            }
        };
        if request.has_learned(Lesson::RefusesTheseSignatures) {
            recall.remember_refusal();
        }
        Ok(reply)
    }

    fn check_limit_was_obeyed(&self, limit: usize, usage: Usage) {
        if usage.generated_tokens - usage.reasoning_tokens > limit.saturating_mul(2) {
            let correction = Correction::Lesson(Lesson::NamesItsLimit(LimitName::MaxTokens));
            self.corrections.remember(self.name(), &[correction]);
        }
    }
}

impl UpstreamReply {
    async fn open(
        upstream: &Arc<Upstream>,
        body: ResponseBody,
        mut attempt: Attempt,
        mut reading: Reading,
        delivery: Delivery,
    ) -> Result<Self, Failure> {
        let last_heard = LastHeard::now();
        // Some servers answer in one piece, even when they are asked to stream.
        let data = if body.is_json() {
            let json = attempt.read_json(body).await?;
            reading
                .decoder
                .push_whole(&json)
                .map_err(|cause| attempt.charge.fail(cause))?;
            stream::empty().boxed()
        } else {
            body.events(last_heard.clone()).boxed()
        };

        let asked_in_words = reading.asked_in_words.clone();
        let mut reply = Self {
            upstream: Arc::clone(upstream),
            buffered: Vec::new(),
            whole: Reply::default(),
            bill: attempt.charge.bill.clone(),
            source: Some(Source {
                data,
                liveness: Liveness::new(attempt.timeout, last_heard),
                attempt,
                reading,
            }),
        };
        reply.read_more().await?;
        let is_buffered =
            delivery == Delivery::Buffered || asked_in_words.call.is_some() || asked_in_words.json;
        while is_buffered && reply.source.is_some() {
            reply.read_more().await?;
        }

        if let Some(tools) = &asked_in_words.call
            && reply.lacks_a_call_to(tools)
        {
            return Err(Failure::no_call());
        }
        if asked_in_words.json {
            reply.remove_code_fence();
        }
        Ok(reply)
    }

    /// A reply that was cut off or refused says so itself.
    fn lacks_a_call_to(&self, tools: &[String]) -> bool {
        self.whole.choices.iter().all(|choice| {
            let is_cut = choice.finish.as_ref().is_some_and(|finish| finish.is_cut());
            let is_excused = is_cut || !choice.refusal.is_empty();
            let has_other_call = choice.calls.iter().any(|call| !tools.contains(&call.name));
            has_other_call || (choice.calls.is_empty() && !is_excused)
        })
    }

    /// A model that is asked for JSON in words often puts it in a Markdown block.
    fn remove_code_fence(&mut self) {
        let Some(choice) = self.whole.choices.first() else {
            return;
        };
        let fenced = choice.text.trim().strip_prefix("```");
        let Some(inside) = fenced.and_then(|rest| rest.strip_suffix("```")) else {
            return;
        };
        let mut json = inside.trim_start_matches("json").trim().to_owned();
        self.buffered.retain_mut(|event| match event {
            Event::Output { text, .. } => {
                *text = std::mem::take(&mut json);
                !text.is_empty()
            }
            _ => true,
        });
    }

    /// The events that have been read and not yet asked for. For a buffered reply, that is all.
    pub(crate) fn buffered(&self) -> &[Event] {
        &self.buffered
    }

    /// Returns the next events. The last are `Finished` and `Usage`, and then there are none.
    pub(crate) async fn next(&mut self) -> Result<Vec<Event>, Failure> {
        if self.buffered.is_empty()
            && let Err(failure) = self.read_more().await
        {
            self.upstream
                .report(&failure.without_upstream_message(), &self.bill);
            return Err(failure);
        }
        Ok(std::mem::take(&mut self.buffered))
    }

    /// Reads until there are more events, or until the reply is complete.
    async fn read_more(&mut self) -> Result<(), Failure> {
        let Some(source) = &mut self.source else {
            return Ok(());
        };
        let events = source.next_events().await?;
        for event in &events {
            self.whole.absorb(event.clone());
        }
        let is_complete = matches!(events.last(), Some(Event::Usage(_)));
        self.buffered.extend(events);
        if !is_complete {
            self.upstream.breaker().record_output();
            return Ok(());
        }

        let reading = &source.reading;
        if let Some(choice) = self.whole.choices.first() {
            reading.recall.remember(choice);
        }
        if let Some(limit) = reading.ignorable_limit
            && let Some(usage) = reading.decoder.usage()
        {
            self.upstream.check_limit_was_obeyed(limit, usage);
        }
        self.source = None;
        self.upstream.report_success();
        Ok(())
    }
}

impl Source {
    /// Returns at least one event. The reply's last is its `Usage`.
    async fn next_events(&mut self) -> Result<Vec<Event>, Failure> {
        self.liveness.resume();
        while !self.reading.decoder.is_over()
            && let Some(data) = self.next_data().await?
        {
            let decoder = &mut self.reading.decoder;
            let charge = &mut self.attempt.charge;
            if decoder.push(&data).map_err(|cause| charge.fail(cause))? {
                self.liveness.record_progress();
            }
            charge.update(decoder);

            let events = decoder.take_events();
            if !events.is_empty() {
                return Ok(events);
            }
        }

        self.attempt.charge.update(&self.reading.decoder);
        let mut events = self.reading.decoder.finish().map_err(Failure::transient)?;
        events.push(Event::Usage(self.attempt.charge.usage));
        Ok(events)
    }

    async fn next_data(&mut self) -> Result<Option<String>, Failure> {
        loop {
            let deadline = self.liveness.deadline();
            if deadline.at <= Instant::now() {
                return Err(self.attempt.time_out_after(deadline.limit));
            }
            // A comment is no event, but it may have put the deadline off meanwhile.
            if let Ok(data) = timeout_at(deadline.at, self.data.next()).await {
                return data.transpose();
            }
        }
    }
}
