//! A message, and the events that build it up.

use reflexd_chat::{ApiError, Event, Finish};
use serde_json::{Value, json};

use crate::Encoder;
use crate::blocks::{Blocks, Change, Kind};
use crate::protocol::{named_event, random_id};

/// Clients drop thinking that has no signature. Nothing checks it when it comes back.
const SIGNATURE: &str = "unsigned";

pub(super) struct MessageEncoder {
    id: String,
    model: String,
    blocks: Blocks,
}

fn content(kind: &Kind, text: &str, signature: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            // Arguments that were cut off do not parse.
            let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl MessageEncoder {
    pub(super) fn new(model: &str) -> Self {
        Self {
            id: random_id("msg_"),
            model: model.to_owned(),
            blocks: Blocks::default(),
        }
    }

    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.blocks.finish {
            None => (None, None),
            Some(Finish::Stop) => (Some("end_turn"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Finish::Calls) => (Some("tool_use"), None),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(Finish::Filtered) => (Some("refusal"), None),
        }
    }

    /// Unlike OpenAI's, this count of input leaves the cached tokens out.
    fn usage(&self) -> Value {
        let usage = self.blocks.usage;
        json!({
            "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.generated_tokens,
        })
    }

    fn message(&self) -> Value {
        let (reason, sequence) = self.stop();
        let content: Value = self
            .blocks
            .list
            .iter()
            .map(|block| content(&block.kind, &block.text, SIGNATURE))
            .collect();
        let message = json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": reason, "stop_sequence": sequence, "usage": self.usage(),
        });
        self.blocks.with_own_member(message)
    }

    fn events(&self, change: Change) -> Vec<Value> {
        let kind = |index: usize| &self.blocks.list[index].kind;
        let delta = |index: usize, kind: &str, key: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}});
        match change {
            Change::Opened(index) => vec![
                json!({"type": "content_block_start", "index": index, "content_block": content(kind(index), "", "")}),
            ],
            Change::Grew(index, text) => vec![match kind(index) {
                Kind::Reasoning => delta(index, "thinking_delta", "thinking", &text),
                Kind::Text => delta(index, "text_delta", "text", &text),
                Kind::Call { .. } => delta(index, "input_json_delta", "partial_json", &text),
            }],
            Change::Closed(index) => {
                let signature = (*kind(index) == Kind::Reasoning)
                    .then(|| delta(index, "signature_delta", "signature", SIGNATURE));
                signature
                    .into_iter()
                    .chain([json!({"type": "content_block_stop", "index": index})])
                    .collect()
            }
            Change::Done => {
                let (reason, sequence) = self.stop();
                let stop = json!({"stop_reason": reason, "stop_sequence": sequence});
                let delta = json!({"type": "message_delta", "delta": stop, "usage": self.usage()});
                vec![
                    self.blocks.with_own_member(delta),
                    json!({"type": "message_stop"}),
                ]
            }
        }
    }
}

impl Encoder for MessageEncoder {
    fn opening(&mut self) -> String {
        named_event(&json!({"type": "message_start", "message": self.message()}))
    }

    fn push(&mut self, event: Event) -> String {
        let changes = self.blocks.absorb(event);
        changes
            .into_iter()
            .flat_map(|change| self.events(change))
            .map(|event| named_event(&event))
            .collect()
    }

    fn keep_alive(&mut self) -> String {
        named_event(&json!({"type": "ping"}))
    }

    fn fail(&mut self, error: &ApiError) -> String {
        named_event(&super::error_body(error))
    }

    fn whole(&self) -> String {
        self.message().to_string()
    }
}
