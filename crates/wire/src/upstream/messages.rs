//! Anthropic's Messages API, as a client. Its current models take no sampling settings, so none are
//! sent.

use reflexd_chat::{Conversation, FinishReason, Message, Role, Tool, ToolCall, ToolChoice};
use serde_json::{Value, json};

use super::UpstreamTurn;
use super::assembler::Assembler;
use super::json::{items, text};
use super::portable::{self, ContentPart};
use super::usage::token_count;

const EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

/// The protocol has no format that means any JSON object, so one is asked for in words.
const ANY_OBJECT_PROMPT: &str = "Answer with one JSON object and nothing else.";

pub(super) fn request(turn: UpstreamTurn<'_>) -> Value {
    let conversation = turn.conversation;
    let system_count = conversation
        .messages
        .iter()
        .take_while(|message| message.role == Role::System)
        .count();
    let (system, history) = conversation.messages.split_at(system_count);
    let mut system: Vec<Value> = system.iter().flat_map(encode_blocks).collect();

    let mut body = json!({
        "model": turn.model,
        "max_tokens": turn.max_tokens,
        "messages": encode_messages(history, &conversation.prefill),
    });
    let stop: Vec<&String> = turn
        .stop
        .iter()
        .filter(|stop| !stop.trim().is_empty())
        .collect();
    if !stop.is_empty() {
        body["stop_sequences"] = json!(stop);
    }
    if can_think(conversation) {
        body["thinking"] = json!({"type": "adaptive"});
    }
    if turn.is_chat {
        body["stream"] = true.into();
        body["cache_control"] = json!({"type": "ephemeral"});
    }

    if let Some(effort) = conversation.effort.as_deref()
        && EFFORTS.contains(&effort)
    {
        body["output_config"]["effort"] = effort.into();
    }
    if let Some(schema) = &conversation.answer_schema {
        if portable::is_any_object(schema) {
            system.push(encode_part(ContentPart::Text(ANY_OBJECT_PROMPT)));
        } else {
            body["output_config"]["format"] = json!({"type": "json_schema", "schema": schema});
        }
    }
    if !system.is_empty() {
        body["system"] = system.into();
    }

    if !conversation.tools.is_empty() {
        body["tools"] = conversation.tools.iter().map(encode_tool).collect();
        body["tool_choice"] = encode_tool_choice(conversation);
    }
    body
}

/// The protocol does not allow thinking together with a required call or a prefill.
fn can_think(conversation: &Conversation) -> bool {
    conversation.thinking == Some(true)
        && conversation.calls.mode != ToolChoice::Required
        && conversation.prefill.is_empty()
}

fn encode_tool(tool: &Tool) -> Value {
    json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters})
}

fn encode_tool_choice(conversation: &Conversation) -> Value {
    let mut choice = match conversation.calls.mode {
        ToolChoice::None => return json!({"type": "none"}),
        ToolChoice::Auto => json!({"type": "auto"}),
        ToolChoice::Required => match portable::forced_tool(conversation) {
            Some(name) => json!({"type": "tool", "name": name}),
            None => json!({"type": "any"}),
        },
    };
    if conversation.calls.at_most_one {
        choice["disable_parallel_tool_use"] = true.into();
    }
    choice
}

/// Roles must alternate. So all that stands between two of the assistant's turns becomes one turn
/// of the user, tool results and late system text included.
fn encode_messages(history: &[Message], prefill: &str) -> Vec<Value> {
    let prefill = Message::new(Role::Assistant, prefill.trim_end());
    let mut turns: Vec<(&str, Vec<Value>)> = Vec::new();
    for message in history.iter().chain([&prefill]) {
        let blocks = encode_blocks(message);
        if blocks.is_empty() {
            continue;
        }
        let role = match message.role {
            Role::Assistant => "assistant",
            Role::System | Role::User | Role::Tool => "user",
        };
        match turns.last_mut() {
            Some((last_role, content)) if *last_role == role => content.extend(blocks),
            _ => turns.push((role, blocks)),
        }
    }

    let mut messages = Vec::new();
    for (role, mut content) in turns {
        // Tool results must come first in their turn.
        content.sort_by_key(|block| block["type"] != "tool_result");
        messages.push(json!({"role": role, "content": content}));
    }
    messages
}

fn encode_blocks(message: &Message) -> Vec<Value> {
    let parts = portable::content_parts(message);
    let mut blocks: Vec<Value> = parts.into_iter().map(encode_part).collect();
    blocks.extend(message.calls.iter().map(encode_call));

    if message.role == Role::Tool {
        return vec![json!({
            "type": "tool_result",
            "tool_use_id": message.tool_call_id,
            "content": blocks,
        })];
    }
    blocks
}

fn encode_part(part: ContentPart<'_>) -> Value {
    match part {
        ContentPart::Text(text) => json!({"type": "text", "text": text}),
        ContentPart::Image(image) => json!({"type": "image", "source": image_source(&image.url)}),
    }
}

fn image_source(url: &str) -> Value {
    if let Some(rest) = url.strip_prefix("data:")
        && let Some((media_type, data)) = rest.split_once(";base64,")
    {
        return json!({"type": "base64", "media_type": media_type, "data": data});
    }
    json!({"type": "url", "url": url})
}

fn encode_call(call: &ToolCall) -> Value {
    // The input must be an object, but a history may hold any text as a call's arguments.
    let input = match serde_json::from_str(&call.arguments) {
        Ok(object @ Value::Object(_)) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({"arguments": call.arguments}),
    };
    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
}

pub(super) fn read_event(event: &Value, reply: &mut Assembler) -> Result<(), String> {
    let index = &event["index"];
    match text(&event["type"]) {
        "message_start" => read_usage(&event["message"]["usage"], reply),
        "content_block_start" => read_block(index, &event["content_block"], reply)?,
        "content_block_delta" => read_delta(index, &event["delta"], reply)?,
        "message_delta" => {
            read_usage(&event["usage"], reply);
            reply.finish = read_stop_reason(&event["delta"]);
        }
        "message_stop" => reply.is_over = true,
        _ => {}
    }
    Ok(())
}

pub(super) fn read_whole(message: &Value, reply: &mut Assembler) -> Result<(), String> {
    for (index, block) in items(&message["content"]).iter().enumerate() {
        read_block(&index.into(), block, reply)?;
    }
    read_usage(&message["usage"], reply);
    reply.finish = read_stop_reason(message);
    Ok(())
}

fn read_block(index: &Value, block: &Value, reply: &mut Assembler) -> Result<(), String> {
    match text(&block["type"]) {
        "text" => reply.push_text(text(&block["text"])),
        "thinking" => reply.push_reasoning(text(&block["thinking"])),
        "tool_use" => {
            reply.start_call(index, text(&block["id"]), text(&block["name"]))?;
            // A stream opens a call with an empty input, and sends the real one in fragments.
            let input = &block["input"];
            if input.as_object().is_some_and(|members| !members.is_empty()) {
                reply.push_arguments(index, &input.to_string())?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn read_delta(index: &Value, delta: &Value, reply: &mut Assembler) -> Result<(), String> {
    match text(&delta["type"]) {
        "text_delta" => reply.push_text(text(&delta["text"])),
        "thinking_delta" => reply.push_reasoning(text(&delta["thinking"])),
        "input_json_delta" => reply.push_arguments(index, text(&delta["partial_json"]))?,
        _ => {}
    }
    Ok(())
}

fn read_stop_reason(message: &Value) -> Option<FinishReason> {
    let finish = match message["stop_reason"].as_str()? {
        "end_turn" | "tool_use" => FinishReason::Stop,
        "stop_sequence" => FinishReason::StopString(text(&message["stop_sequence"]).to_owned()),
        "refusal" => FinishReason::Filtered,
        // Whatever else stopped it, the reply is incomplete.
        _ => FinishReason::Length,
    };
    Some(finish)
}

/// Each count replaces the one that was reported before, and an absent one keeps its value.
fn read_usage(counts: &Value, reply: &mut Assembler) {
    if !counts.is_object() {
        return;
    }
    let usage = reply.usage.get_or_insert_default();
    let updated = |name: &str, before: usize| token_count(&counts[name]).unwrap_or(before);

    // This protocol's count of input leaves out the tokens that are read from or put in its cache.
    let uncached_before = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens;
    let uncached = updated("input_tokens", uncached_before);
    usage.cached_tokens = updated("cache_read_input_tokens", usage.cached_tokens);
    usage.cache_write_tokens = updated("cache_creation_input_tokens", usage.cache_write_tokens);
    usage.prompt_tokens = uncached + usage.cached_tokens + usage.cache_write_tokens;
    usage.generated_tokens = updated("output_tokens", usage.generated_tokens);
}
