//! Encodes a reply as one message, or as the events that build it up.

use reflexd_chat::passback::PassbackItem;
use reflexd_chat::{ApiError, Event, FinishReason, Query};
use serde_json::{Value, json};

use super::error_body;
use crate::blocks::{Block, BlockKind, Blocks, Change, PhasePlace};
use crate::codec::ReplyEncoder;
use crate::id::random_id;
use crate::passback::{UNSIGNED, seal};
use crate::sse::named_event;

pub(super) struct MessageEncoder {
    id: String,
    model: String,
    blocks: Blocks,
}

impl ReplyEncoder for MessageEncoder {
    fn opening(&mut self) -> String {
        named_event(&json!({"type": "message_start", "message": self.message_body()}))
    }

    fn push(&mut self, event: Event) -> String {
        let mut stream = String::new();
        for change in self.blocks.apply(event) {
            stream += &match change {
                Change::Opened(index) => self.block_start(index),
                Change::Grew(index, text) => self.block_delta(index, &text),
                Change::Closed(index) => self.block_stop(index),
                Change::Done => self.message_stop(),
            };
        }
        stream
    }

    fn keep_alive(&mut self) -> String {
        named_event(&json!({"type": "ping"}))
    }

    fn fail(&mut self, error: &ApiError) -> String {
        named_event(&error_body(error))
    }

    fn whole(&self) -> String {
        self.message_body().to_string()
    }
}

impl MessageEncoder {
    pub(super) fn new(model: &str, query: &Query) -> Self {
        Self {
            id: random_id("msg_"),
            model: model.to_owned(),
            blocks: Blocks::new(query, PhasePlace::WithTheReasoning),
        }
    }

    fn message_body(&self) -> Value {
        let content: Value = self
            .blocks
            .list
            .iter()
            .map(|block| block_body(block, &block.text, &signature(block)))
            .collect();
        self.blocks.with_extension(json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": self.stop_reason(),
            "stop_sequence": self.stop_sequence(),
            "usage": self.usage_body(),
        }))
    }

    fn stop_reason(&self) -> Option<&'static str> {
        self.blocks.finish.as_ref().map(|finish| match finish {
            FinishReason::Stop => "end_turn",
            FinishReason::StopString(_) => "stop_sequence",
            FinishReason::Calls => "tool_use",
            FinishReason::Length => "max_tokens",
            FinishReason::Filtered | FinishReason::Refused => "refusal",
        })
    }

    fn stop_sequence(&self) -> Option<&str> {
        match &self.blocks.finish {
            Some(FinishReason::StopString(stop)) => Some(stop),
            _ => None,
        }
    }

    /// Unlike OpenAI's, this protocol's count of input leaves the cached tokens out.
    fn usage_body(&self) -> Value {
        let usage = self.blocks.usage;
        json!({
            "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.generated_tokens,
        })
    }

    fn block_start(&self, index: usize) -> String {
        let block = block_body(&self.blocks.list[index], "", "");
        named_event(&json!({"type": "content_block_start", "index": index, "content_block": block}))
    }

    fn block_delta(&self, index: usize, text: &str) -> String {
        let delta = match self.blocks.list[index].kind {
            BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            BlockKind::Text | BlockKind::Refusal => json!({"type": "text_delta", "text": text}),
            BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        };
        delta_event(index, &delta)
    }

    fn block_stop(&self, index: usize) -> String {
        let mut stream = String::new();
        let block = &self.blocks.list[index];
        if block.kind == BlockKind::Reasoning && redacted(block).is_none() {
            let delta = json!({"type": "signature_delta", "signature": signature(block)});
            stream += &delta_event(index, &delta);
        }
        stream += &named_event(&json!({"type": "content_block_stop", "index": index}));
        stream
    }

    fn message_stop(&self) -> String {
        let outcome = self.blocks.with_extension(json!({
            "type": "message_delta",
            "delta": {"stop_reason": self.stop_reason(), "stop_sequence": self.stop_sequence()},
            "usage": self.usage_body(),
        }));
        named_event(&outcome) + &named_event(&json!({"type": "message_stop"}))
    }
}

/// Anthropic's own block, if that is all that the block's passback holds.
fn native(block: &Block) -> Option<&Value> {
    let mut items = block.passback.items.iter().filter(|item| !item.is_place());
    let Some(PassbackItem::Thinking(native)) = items.next() else {
        return None;
    };
    let has_its_text = native["thinking"].as_str().unwrap_or_default() == block.text;
    (has_its_text && items.next().is_none()).then_some(native)
}

fn redacted(block: &Block) -> Option<&Value> {
    native(block).filter(|native| native["type"] == "redacted_thinking")
}

fn signature(block: &Block) -> String {
    match native(block).and_then(|native| native["signature"].as_str()) {
        Some(signature) => signature.to_owned(),
        None if block.passback.is_empty() => UNSIGNED.to_owned(),
        None => seal(&block.passback),
    }
}

fn block_body(block: &Block, text: &str, signature: &str) -> Value {
    if let Some(redacted) = redacted(block) {
        return redacted.clone();
    }
    match &block.kind {
        BlockKind::Reasoning => {
            json!({"type": "thinking", "thinking": text, "signature": signature})
        }
        BlockKind::Text | BlockKind::Refusal => json!({"type": "text", "text": text}),
        BlockKind::Call { id, name } => {
            // Arguments do not parse if they were cut off, or have not begun.
            let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn delta_event(index: usize, delta: &Value) -> String {
    named_event(&json!({"type": "content_block_delta", "index": index, "delta": delta}))
}
