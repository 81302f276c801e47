//! A response, and the events that build it up.

use std::collections::HashMap;
use std::sync::Arc;

use reflexd_chat::{ApiError, Event, Finish, OVERFLOW, Query, Tool, Usage};
use serde_json::{Value, json};

use super::store::{ResponseStore, StoredResponse};
use super::tools::Origin;
use crate::blocks::{Block, Blocks, Change, Kind};
use crate::field::Field;
use crate::protocol::{named_event, random_id};
use crate::{Context, Encoder};

pub(super) struct ResponseEncoder {
    /// As it is before any output.
    blank: Value,
    id: String,
    origins: HashMap<String, Origin>,
    blocks: Blocks,
    /// The items before this response, if it is to be stored.
    history: Option<Vec<Value>>,
    store: Arc<dyn ResponseStore>,
    scope: String,
    sequence_number: usize,
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

pub(crate) fn usage_body(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    })
}

impl ResponseEncoder {
    pub(super) fn new(
        request: &Field<'_>,
        query: &Query,
        origins: HashMap<String, Origin>,
        history: Option<Vec<Value>>,
        context: &Context<'_>,
    ) -> Self {
        let id = random_id("resp_");
        let asked = |name: &str, default: Value| {
            request
                .get(name)
                .map_or(default, |field| field.value.clone())
        };
        let blank = json!({
            "id": id, "object": "response", "created_at": context.now, "model": context.model, "status": "in_progress",
            "output": [], "usage": null, "error": null, "incomplete_details": null, "store": history.is_some(),
            "max_output_tokens": query.max_tokens,
            "instructions": asked("instructions", Value::Null),
            "metadata": asked("metadata", json!({})),
            "parallel_tool_calls": asked("parallel_tool_calls", true.into()),
            "previous_response_id": asked("previous_response_id", Value::Null),
            "temperature": asked("temperature", query.sampling.temperature.into()),
            "top_p": asked("top_p", query.sampling.top_p.into()),
            "text": asked("text", json!({"format": {"type": "text"}})),
            "tool_choice": asked("tool_choice", "auto".into()),
            "tools": asked("tools", json!([])),
        });
        Self {
            blank,
            id,
            origins,
            blocks: Blocks::default(),
            history,
            store: Arc::clone(&context.store),
            scope: context.caller.scope.clone(),
            sequence_number: 0,
        }
    }

    fn event(&mut self, name: &str, members: Value) -> String {
        let head =
            json!({"type": format!("response.{name}"), "sequence_number": self.sequence_number});
        self.sequence_number += 1;
        named_event(&merged(head, members))
    }

    fn item_event(&mut self, index: usize, name: &str, members: Value) -> String {
        self.event(
            name,
            merged(
                json!({"output_index": index, "item_id": self.item_id(index)}),
                members,
            ),
        )
    }

    fn is_custom(&self, index: usize) -> bool {
        matches!(&self.blocks.list[index].kind, Kind::Call { name, .. } if self.origins.get(name).is_some_and(|tool| tool.is_custom))
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.blocks.list[index].kind {
            Kind::Reasoning => "rs_",
            Kind::Text => "msg_",
            Kind::Call { .. } if self.is_custom(index) => "ctc_",
            Kind::Call { .. } => "fc_",
        };
        format!("{}{index}", self.id.replacen("resp_", prefix, 1))
    }

    /// A custom tool's text is the one argument of the function that the model called.
    fn content(&self, index: usize) -> String {
        let text = &self.blocks.list[index].text;
        if !self.is_custom(index) {
            return text.clone();
        }
        serde_json::from_str::<Value>(text).unwrap_or_default()[Tool::INPUT]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }

    fn part(&self, index: usize, text: &str) -> Option<Value> {
        match self.blocks.list[index].kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Text => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            Kind::Call { .. } => None,
        }
    }

    /// Without its content unless it `is_closed`.
    fn item(&self, index: usize, is_closed: bool) -> Value {
        let (block, text) = (
            &self.blocks.list[index],
            if is_closed {
                self.content(index)
            } else {
                String::new()
            },
        );
        let parts = Vec::from_iter(self.part(index, &text).filter(|_| is_closed));
        let own = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": parts}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": parts}),
            Kind::Call { id, name } => {
                let origin = self.origins.get(name);
                let (kind, key) = if self.is_custom(index) {
                    ("custom_tool_call", "input")
                } else {
                    ("function_call", "arguments")
                };
                let mut call = json!({"type": kind, "call_id": id, "name": origin.map_or(name, |tool| &tool.name), key: text});
                if let Some(namespace) = origin.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        let closed = if block.is_complete {
            "completed"
        } else {
            "incomplete"
        };
        merged(
            json!({"id": self.item_id(index), "status": if is_closed { closed } else { "in_progress" }}),
            own,
        )
    }

    fn opened(&mut self, index: usize) -> String {
        let mut events = self.event(
            "output_item.added",
            json!({"output_index": index, "item": self.item(index, false)}),
        );
        if let Some(part) = self.part(index, "") {
            events += &self.item_event(
                index,
                "content_part.added",
                json!({"content_index": 0, "part": part}),
            );
        }
        events
    }

    /// The start of the names of a block's events, their members, and the member that holds its whole content.
    fn family(&self, index: usize) -> (&'static str, Value, &'static str) {
        match self.blocks.list[index].kind {
            Kind::Reasoning => ("reasoning_text", json!({"content_index": 0}), "text"),
            Kind::Text => (
                "output_text",
                json!({"content_index": 0, "logprobs": []}),
                "text",
            ),
            Kind::Call { .. } if self.is_custom(index) => {
                ("custom_tool_call_input", json!({}), "input")
            }
            Kind::Call { .. } => ("function_call_arguments", json!({}), "arguments"),
        }
    }

    fn grew(&mut self, index: usize, delta: &str) -> String {
        let (family, members, _) = self.family(index);
        self.item_event(
            index,
            &format!("{family}.delta"),
            merged(members, json!({"delta": delta})),
        )
    }

    fn closed(&mut self, index: usize) -> String {
        let (text, (family, members, key)) = (self.content(index), self.family(index));
        let part = self.part(index, &text);
        // Codex runs a call the moment that it is done, so one that was cut off never is.
        if part.is_none() && !self.blocks.list[index].is_complete {
            return String::new();
        }
        let mut events = if self.is_custom(index) {
            self.grew(index, &text)
        } else {
            String::new()
        };
        events += &self.item_event(
            index,
            &format!("{family}.done"),
            merged(members, json!({key: text})),
        );
        if let Some(part) = part {
            events += &self.item_event(
                index,
                "content_part.done",
                json!({"content_index": 0, "part": part}),
            );
        }
        events
            + &self.event(
                "output_item.done",
                json!({"output_index": index, "item": self.item(index, true)}),
            )
    }

    fn was_cut(&self) -> bool {
        self.blocks.finish.as_ref().is_some_and(Finish::is_cut)
    }

    /// A client that set no limit does not expect a cut, and would run half of a call.
    fn output(&self) -> Vec<Value> {
        let expects_a_cut = !self.blank["max_output_tokens"].is_null();
        let is_shown = |block: &Block| {
            block.is_complete || expects_a_cut || !matches!(block.kind, Kind::Call { .. })
        };
        (0..self.blocks.list.len())
            .filter(|&index| is_shown(&self.blocks.list[index]))
            .map(|index| self.item(index, true))
            .collect()
    }

    fn response(&self) -> Value {
        let reason = if self.blocks.finish == Some(Finish::Filtered) {
            "content_filter"
        } else {
            "max_output_tokens"
        };
        let outcome = json!({
            "status": if self.was_cut() { "incomplete" } else { "completed" },
            "incomplete_details": self.was_cut().then(|| json!({"reason": reason})),
            "output": self.output(),
            "usage": usage_body(self.blocks.usage),
        });
        self.blocks
            .with_own_member(merged(self.blank.clone(), outcome))
    }

    fn done(&mut self) -> String {
        let response = self.response();
        if let Some(mut history) = self.history.take() {
            history.extend(self.output());
            self.store.insert(StoredResponse {
                id: self.id.clone(),
                scope: self.scope.clone(),
                response: response.to_string(),
                history: Value::Array(history).to_string(),
            });
        }
        self.event(
            if self.was_cut() {
                "incomplete"
            } else {
                "completed"
            },
            json!({"response": response}),
        )
    }
}

impl Encoder for ResponseEncoder {
    fn opening(&mut self) -> String {
        self.event("created", json!({"response": self.blank})) + &self.keep_alive()
    }

    fn push(&mut self, event: Event) -> String {
        let changes = self
            .blocks
            .absorb(event)
            .into_iter()
            .map(|change| match change {
                Change::Opened(index) => self.opened(index),
                Change::Grew(index, _) if self.is_custom(index) => String::new(),
                Change::Grew(index, delta) => self.grew(index, &delta),
                Change::Closed(index) => self.closed(index),
                Change::Done => self.done(),
            });
        changes.collect()
    }

    /// Codex does not count comments as signs of life.
    fn keep_alive(&mut self) -> String {
        self.event("in_progress", json!({"response": self.blank}))
    }

    fn fail(&mut self, error: &ApiError) -> String {
        // No stream has begun, and the event would copy instructions that may be the very thing that is too large.
        if self.sequence_number == 0 {
            return String::new();
        }
        // Codex compacts its history on this code, and retries on the other.
        let code = error
            .code
            .filter(|code| *code == OVERFLOW)
            .unwrap_or("server_error");
        let failure =
            json!({"status": "failed", "error": {"code": code, "message": error.message}});
        self.event(
            "failed",
            json!({"response": merged(self.blank.clone(), failure)}),
        )
    }

    fn whole(&self) -> String {
        self.response().to_string()
    }
}
