//! Encodes one block of a reply as an output item, and as the events that stream that item.

use reflexd_chat::Tool;
use reflexd_chat::passback::PassbackItem;
use serde_json::{Value, json};

use super::tools::{ClientTool, ClientTools, ToolKind};
use crate::blocks::{Block, BlockKind};
use crate::passback::seal;

/// An event that has yet to get its place in the stream.
pub(super) struct ItemEvent {
    /// What follows `response.` in the event's type.
    pub(super) name: String,
    pub(super) members: Value,
}

pub(super) struct OutputItem<'a> {
    response_id: &'a str,
    index: usize,
    block: &'a Block,
    /// The tool that the block calls, if it is a call of one that the request declared.
    tool: Option<&'a ClientTool>,
}

#[derive(Clone, Copy)]
enum ItemKind {
    Reasoning,
    Message,
    Refusal,
    FunctionCall,
    CustomToolCall,
    ToolSearchCall,
}

impl ItemKind {
    fn id_prefix(self) -> &'static str {
        match self {
            Self::Reasoning => "rs_",
            Self::Message | Self::Refusal => "msg_",
            Self::FunctionCall => "fc_",
            Self::CustomToolCall => "ctc_",
            Self::ToolSearchCall => "tsc_",
        }
    }

    fn type_name(self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning",
            Self::Message | Self::Refusal => "message",
            Self::FunctionCall => "function_call",
            Self::CustomToolCall => "custom_tool_call",
            Self::ToolSearchCall => "tool_search_call",
        }
    }

    /// What comes before `.delta` and `.done` in the names of the events that carry the content.
    fn event_stem(self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning_text",
            Self::Message => "output_text",
            Self::Refusal => "refusal",
            Self::FunctionCall | Self::ToolSearchCall => "function_call_arguments",
            Self::CustomToolCall => "custom_tool_call_input",
        }
    }

    /// The member that holds the whole content.
    fn content_member(self) -> &'static str {
        match self {
            Self::Reasoning | Self::Message => "text",
            Self::Refusal => "refusal",
            Self::FunctionCall | Self::ToolSearchCall => "arguments",
            Self::CustomToolCall => "input",
        }
    }
}

impl<'a> OutputItem<'a> {
    pub(super) fn new(
        response_id: &'a str,
        index: usize,
        block: &'a Block,
        tools: &'a ClientTools,
    ) -> Self {
        let tool = match &block.kind {
            BlockKind::Call { name, .. } => tools.get(name),
            BlockKind::Reasoning | BlockKind::Text | BlockKind::Refusal => None,
        };
        Self {
            response_id,
            index,
            block,
            tool,
        }
    }

    pub(super) fn is_unfinished_call(&self) -> bool {
        matches!(self.block.kind, BlockKind::Call { .. }) && !self.block.is_complete
    }

    /// The item with all its content, once its block has closed.
    pub(super) fn final_body(&self) -> Value {
        let status = if self.block.is_complete {
            "completed"
        } else {
            "incomplete"
        };
        let content = self.content();
        self.body(status, &content, self.part(&content).as_slice())
    }

    pub(super) fn opening_events(&self) -> Vec<ItemEvent> {
        let body = self.body("in_progress", "", &[]);
        let mut events = vec![self.item_event("output_item.added", body)];
        if let Some(part) = self.part("") {
            events.push(self.part_event("content_part.added", part));
        }
        events
    }

    pub(super) fn delta_events(&self, delta: &str) -> Vec<ItemEvent> {
        // A custom tool's input is inside the JSON that is growing, so it is sent at the end. A
        // search's arguments have no events of their own.
        if self.calls(ToolKind::Custom) || self.calls(ToolKind::Search) {
            return Vec::new();
        }
        vec![self.content_event("delta", "delta", delta)]
    }

    pub(super) fn closing_events(&self) -> Vec<ItemEvent> {
        let mut events = Vec::new();
        // Codex runs a call the moment that it is done, so one that was cut off is never done.
        if self.is_unfinished_call() {
            return events;
        }

        let content = self.content();
        if self.calls(ToolKind::Custom) {
            events.push(self.content_event("delta", "delta", &content));
        }
        if !self.calls(ToolKind::Search) {
            events.push(self.content_event("done", self.kind().content_member(), &content));
        }
        if let Some(part) = self.part(&content) {
            events.push(self.part_event("content_part.done", part));
        }
        events.push(self.item_event("output_item.done", self.final_body()));
        events
    }

    fn calls(&self, kind: ToolKind) -> bool {
        self.tool.is_some_and(|tool| tool.kind == kind)
    }

    fn kind(&self) -> ItemKind {
        match self.block.kind {
            BlockKind::Reasoning => ItemKind::Reasoning,
            BlockKind::Text => ItemKind::Message,
            BlockKind::Refusal => ItemKind::Refusal,
            BlockKind::Call { .. } if self.calls(ToolKind::Custom) => ItemKind::CustomToolCall,
            BlockKind::Call { .. } if self.calls(ToolKind::Search) => ItemKind::ToolSearchCall,
            BlockKind::Call { .. } => ItemKind::FunctionCall,
        }
    }

    fn id(&self) -> String {
        let prefix = self.kind().id_prefix();
        let stem = self.response_id.replacen("resp_", prefix, 1);
        format!("{stem}{}", self.index)
    }

    fn content(&self) -> String {
        if !self.calls(ToolKind::Custom) {
            return self.block.text.clone();
        }
        // A custom tool's input is the one argument of the function that the model called.
        let arguments: Value = serde_json::from_str(&self.block.text).unwrap_or_default();
        let input = arguments[Tool::INPUT].as_str();
        input.unwrap_or_default().to_owned()
    }

    /// Reasoning and messages hold their text in one content part. Calls have none.
    fn part(&self, text: &str) -> Option<Value> {
        match self.block.kind {
            BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            BlockKind::Text => Some(json!({
                "type": "output_text",
                "text": text,
                "annotations": [],
                "logprobs": [],
            })),
            BlockKind::Refusal => Some(json!({"type": "refusal", "refusal": text})),
            BlockKind::Call { .. } => None,
        }
    }

    fn body(&self, status: &str, content: &str, parts: &[Value]) -> Value {
        let kind = self.kind();
        let mut body = json!({"id": self.id(), "status": status, "type": kind.type_name()});
        match &self.block.kind {
            BlockKind::Reasoning => {
                body["summary"] = json!([]);
                body["content"] = json!(parts);
                // Even OpenAI's own is sealed, since it is bound to an id that this item lacks.
                if !self.block.passback.is_empty() {
                    body["encrypted_content"] = json!(seal(&self.block.passback));
                }
            }
            BlockKind::Text | BlockKind::Refusal => {
                body["role"] = json!("assistant");
                body["content"] = json!(parts);
                if let [PassbackItem::Phase(phase)] = &self.block.passback.items[..] {
                    body["phase"] = json!(phase);
                }
            }
            BlockKind::Call { id, .. } if self.calls(ToolKind::Search) => {
                body["call_id"] = json!(id);
                body["execution"] = json!("client");
                body["arguments"] = serde_json::from_str(content).unwrap_or_else(|_| json!({}));
            }
            BlockKind::Call { id, name } => {
                body["call_id"] = json!(id);
                body["name"] = json!(self.tool.map_or(name, |tool| &tool.name));
                body[kind.content_member()] = json!(content);
                if let Some(tool) = self.tool
                    && let Some(namespace) = &tool.namespace
                {
                    body["namespace"] = json!(namespace);
                }
            }
        }
        body
    }

    fn item_event(&self, name: &str, item: Value) -> ItemEvent {
        ItemEvent {
            name: name.to_owned(),
            members: json!({"output_index": self.index, "item": item}),
        }
    }

    fn part_event(&self, name: &str, part: Value) -> ItemEvent {
        ItemEvent {
            name: name.to_owned(),
            members: json!({
                "output_index": self.index,
                "item_id": self.id(),
                "content_index": 0,
                "part": part,
            }),
        }
    }

    /// Makes an event such as `output_text.delta`, whose member `member` carries `text`.
    fn content_event(&self, suffix: &str, member: &str, text: &str) -> ItemEvent {
        let kind = self.kind();
        let mut members = json!({"output_index": self.index, "item_id": self.id()});
        match kind {
            ItemKind::Reasoning | ItemKind::Refusal => members["content_index"] = json!(0),
            ItemKind::Message => {
                members["content_index"] = json!(0);
                members["logprobs"] = json!([]);
            }
            ItemKind::FunctionCall | ItemKind::CustomToolCall | ItemKind::ToolSearchCall => {}
        }
        members[member] = json!(text);
        ItemEvent {
            name: format!("{}.{suffix}", kind.event_stem()),
            members,
        }
    }
}
