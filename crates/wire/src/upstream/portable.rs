//! Fits a conversation to what every provider accepts. Each change looks only backwards, to keep their caches warm.

use std::collections::{HashMap, HashSet, VecDeque};

use reflexd_chat::{CallMode, Conversation, Image, Message, Role};
use serde_json::{Value, json};

const MAX_NAME_BYTES: usize = 64;
const MAX_ID_BYTES: usize = 40;
const DIGEST_BYTES: usize = 12;

pub(super) enum Piece<'a> {
    Text(&'a str),
    Image(&'a Image),
}

pub(super) fn fit(original: &Conversation) -> Conversation {
    let mut conversation = original.clone();
    if let Some(only) = conversation.calls.only.take() {
        conversation.tools.retain(|tool| only.contains(&tool.name));
    }
    for tool in &mut conversation.tools {
        tool.name = plain(&tool.name, MAX_NAME_BYTES);
        if let Value::Object(schema) = &mut tool.parameters {
            schema.entry("type").or_insert("object".into());
        }
    }
    let (mut made, mut answered) = (VecDeque::new(), HashSet::new());
    for (index, message) in conversation.messages.iter_mut().enumerate() {
        message.text = message.without_billing_header();
        if message.role == Role::Assistant {
            (made, answered) = Default::default();
        }
        for (place, call) in message.calls.iter_mut().enumerate() {
            call.name = plain(&call.name, MAX_NAME_BYTES);
            call.id = if call.id.is_empty() {
                format!("call_{index}_{place}")
            } else {
                plain(&call.id, MAX_ID_BYTES)
            };
            made.push_back(call.id.clone());
        }
        if message.role == Role::Tool {
            let id = message
                .answers
                .as_deref()
                .filter(|id| !id.is_empty())
                .map(|id| plain(id, MAX_ID_BYTES));
            message.answers = id.or_else(|| {
                std::iter::from_fn(|| made.pop_front()).find(|id| !answered.contains(id))
            });
            answered.extend(message.answers.clone());
        }
    }
    conversation
}

/// The client's name for each name that an upstream sees.
pub(super) fn original_names(original: &Conversation) -> HashMap<String, String> {
    original
        .tools
        .iter()
        .map(|tool| (plain(&tool.name, MAX_NAME_BYTES), tool.name.clone()))
        .collect()
}

/// Providers take only ASCII letters, digits, `_` and `-`. A digest keeps names apart that had to change.
fn plain(name: &str, max_bytes: usize) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if (1..=max_bytes).contains(&name.len()) && name.chars().all(is_plain) {
        return name.to_owned();
    }
    let start = name
        .chars()
        .map(|c| if is_plain(c) { c } else { '_' })
        .take(max_bytes - DIGEST_BYTES - 1);
    format!(
        "{}_{}",
        start.collect::<String>(),
        &blake3::hash(name.as_bytes()).to_hex()[..DIGEST_BYTES]
    )
}

/// A message's text and images in their order, without blank text, which Anthropic refuses.
pub(super) fn pieces(message: &Message) -> Vec<Piece<'_>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for image in &message.images {
        pieces.extend([
            Piece::Text(&message.text[start..image.offset]),
            Piece::Image(image),
        ]);
        start = image.offset;
    }
    pieces.push(Piece::Text(&message.text[start..]));
    pieces.retain(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()));
    pieces
}

/// The one tool that the reply must call, if that is so.
pub(super) fn forced_tool(conversation: &Conversation) -> Option<&str> {
    match &conversation.tools[..] {
        [only] if conversation.calls.mode == CallMode::Required => Some(&only.name),
        _ => None,
    }
}

/// OpenAI's `tool_choice` without a name. `auto` goes without saying.
pub(super) fn call_mode(conversation: &Conversation) -> Value {
    match conversation.calls.mode {
        CallMode::Auto => Value::Null,
        CallMode::None => "none".into(),
        CallMode::Required => "required".into(),
    }
}

/// Whether the answer may be any JSON object, which providers do not take as a schema.
pub(super) fn is_any_object(schema: &Value) -> bool {
    *schema == json!({"type": "object"})
}

/// What both of OpenAI's protocols say of an answer's schema.
pub(super) fn named_schema(schema: &Value) -> Value {
    json!({"name": "answer", "schema": schema, "strict": is_closed(schema)})
}

/// OpenAI enforces a schema only if each object requires all its properties and allows no others.
fn is_closed(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().all(is_closed),
        Value::Object(members) => {
            let required: HashSet<&str> = super::items(&schema["required"])
                .iter()
                .map(super::text)
                .collect();
            let is_required = |name: &String| required.contains(name.as_str());
            let closes = || {
                schema["additionalProperties"] == false
                    && schema["properties"]
                        .as_object()
                        .is_some_and(|properties| properties.keys().all(is_required))
            };
            (schema["type"] != "object" || closes()) && members.values().all(is_closed)
        }
        _ => true,
    }
}
