//! Anthropic's Messages, as a client. Its current models take no sampling settings.

use reflexd_chat::{Call, CallMode, Conversation, Finish, Message, Role, Tool};
use serde_json::{Value, json};

use super::assembler::Assembler;
use super::portable::{self, Piece};
use super::{Turn, items, text, token_count};

const EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

/// There is no format for any JSON object, so one is asked for in words.
const ANY_OBJECT: &str = "Answer with one JSON object and nothing else.";

pub(super) fn request(turn: Turn<'_>) -> Value {
    let conversation = turn.conversation;
    let leading = conversation
        .messages
        .iter()
        .take_while(|message| message.role == Role::System)
        .count();
    let (system, history) = conversation.messages.split_at(leading);
    let mut system: Vec<Value> = system.iter().flat_map(blocks).collect();
    let thinks = conversation.thinking == Some(true)
        && conversation.calls.mode != CallMode::Required
        && conversation.prefill.is_empty();
    let stop: Vec<&String> = turn
        .stop
        .iter()
        .filter(|stop| !stop.trim().is_empty())
        .collect();
    let mut body = json!({
        "model": turn.model,
        "max_tokens": turn.max_tokens,
        "messages": messages(history, &conversation.prefill),
        "stop_sequences": (!stop.is_empty()).then_some(stop),
        "thinking": thinks.then(|| json!({"type": "adaptive"})),
        "stream": turn.is_chat.then_some(true),
        "cache_control": turn.is_chat.then(|| json!({"type": "ephemeral"})),
    });
    if let Some(effort) = conversation
        .effort
        .as_deref()
        .filter(|effort| EFFORTS.contains(effort))
    {
        body["output_config"]["effort"] = effort.into();
    }
    match &conversation.answer_schema {
        Some(schema) if portable::is_any_object(schema) => {
            system.push(block(Piece::Text(ANY_OBJECT)))
        }
        Some(schema) => {
            body["output_config"]["format"] = json!({"type": "json_schema", "schema": schema})
        }
        None => {}
    }
    body["system"] = (!system.is_empty()).then_some(system).into();
    if !conversation.tools.is_empty() {
        body["tools"] = conversation.tools.iter().map(tool).collect();
        body["tool_choice"] = tool_choice(conversation);
    }
    body
}

fn tool(
    Tool {
        name,
        description,
        parameters,
        ..
    }: &Tool,
) -> Value {
    json!({"name": name, "description": description, "input_schema": parameters})
}

fn tool_choice(conversation: &Conversation) -> Value {
    let mut choice = match (conversation.calls.mode, portable::forced_tool(conversation)) {
        (_, Some(name)) => json!({"type": "tool", "name": name}),
        (CallMode::Required, None) => json!({"type": "any"}),
        (CallMode::Auto, None) => json!({"type": "auto"}),
        (CallMode::None, None) => return json!({"type": "none"}),
    };
    if conversation.calls.at_most_one {
        choice["disable_parallel_tool_use"] = true.into();
    }
    choice
}

fn block(piece: Piece<'_>) -> Value {
    let url = match piece {
        Piece::Text(text) => return json!({"type": "text", "text": text}),
        Piece::Image(image) => &image.url,
    };
    let source = match url
        .strip_prefix("data:")
        .and_then(|rest| rest.split_once(";base64,"))
    {
        Some((media_type, data)) => {
            json!({"type": "base64", "media_type": media_type, "data": data})
        }
        None => json!({"type": "url", "url": url}),
    };
    json!({"type": "image", "source": source})
}

fn blocks(message: &Message) -> Vec<Value> {
    let call = |Call {
                    id,
                    name,
                    arguments,
                }: &Call| {
        let input = match serde_json::from_str(arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if arguments.trim().is_empty() => json!({}),
            _ => json!({"arguments": arguments}),
        };
        json!({"type": "tool_use", "id": id, "name": name, "input": input})
    };
    let content = portable::pieces(message)
        .into_iter()
        .map(block)
        .chain(message.calls.iter().map(call))
        .collect();
    match message.role {
        Role::Tool => {
            vec![json!({"type": "tool_result", "tool_use_id": message.answers, "content": content})]
        }
        _ => content,
    }
}

/// Turns alternate, so all between two of the assistant's is the user's, late system text included.
fn messages(history: &[Message], prefill: &str) -> Vec<Value> {
    let mut turns: Vec<(&str, Vec<Value>)> = Vec::new();
    for message in history
        .iter()
        .chain([&Message::new(Role::Assistant, prefill.trim_end())])
    {
        let (role, blocks) = (
            if message.role == Role::Assistant {
                "assistant"
            } else {
                "user"
            },
            blocks(message),
        );
        match turns.last_mut() {
            _ if blocks.is_empty() => {}
            Some((last, content)) if *last == role => content.extend(blocks),
            _ => turns.push((role, blocks)),
        }
    }
    let message = |(role, mut content): (&str, Vec<Value>)| {
        content.sort_by_key(|block| block["type"] != "tool_result");
        json!({"role": role, "content": content})
    };
    turns.into_iter().map(message).collect()
}

pub(super) fn read_event(event: &Value, reply: &mut Assembler) -> Result<(), String> {
    let (slot, delta) = (&event["index"], &event["delta"]);
    match (text(&event["type"]), text(&delta["type"])) {
        ("message_start", _) => read_usage(&event["message"]["usage"], reply),
        ("content_block_start", _) => read_block(slot, &event["content_block"], reply)?,
        ("content_block_delta", "text_delta") => reply.text(text(&delta["text"])),
        ("content_block_delta", "thinking_delta") => reply.reasoning(text(&delta["thinking"])),
        ("content_block_delta", "input_json_delta") => {
            reply.arguments(slot, text(&delta["partial_json"]))?
        }
        ("message_delta", _) => read_outcome(delta, &event["usage"], reply),
        ("message_stop", _) => reply.is_over = true,
        _ => {}
    }
    Ok(())
}

pub(super) fn read_whole(message: &Value, reply: &mut Assembler) -> Result<(), String> {
    for (slot, block) in items(&message["content"]).iter().enumerate() {
        read_block(&slot.into(), block, reply)?;
    }
    read_outcome(message, &message["usage"], reply);
    Ok(())
}

fn read_block(slot: &Value, block: &Value, reply: &mut Assembler) -> Result<(), String> {
    match text(&block["type"]) {
        "text" => reply.text(text(&block["text"])),
        "thinking" => reply.reasoning(text(&block["thinking"])),
        "tool_use" => {
            reply.call(slot, text(&block["id"]), text(&block["name"]))?;
            // A stream opens a call with an empty input, and sends the real one in fragments.
            if block["input"]
                .as_object()
                .is_some_and(|input| !input.is_empty())
            {
                reply.arguments(slot, &block["input"].to_string())?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn read_outcome(stop: &Value, usage: &Value, reply: &mut Assembler) {
    read_usage(usage, reply);
    reply.finish = stop["stop_reason"].as_str().map(|reason| match reason {
        "end_turn" | "tool_use" => Finish::Stop,
        "stop_sequence" => Finish::StopString(text(&stop["stop_sequence"]).to_owned()),
        "refusal" => Finish::Filtered,
        // Whatever else stopped it, the reply is incomplete.
        _ => Finish::Length,
    });
}

/// Each count replaces the one before, and one that is absent stands.
fn read_usage(counts: &Value, reply: &mut Assembler) {
    if !counts.is_object() {
        return;
    }
    let usage = reply.usage.get_or_insert_default();
    let count = |name: &str, before: usize| token_count(&counts[name]).unwrap_or(before);
    let fresh = count(
        "input_tokens",
        usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
    );
    usage.cached_tokens = count("cache_read_input_tokens", usage.cached_tokens);
    usage.cache_write_tokens = count("cache_creation_input_tokens", usage.cache_write_tokens);
    usage.prompt_tokens = fresh + usage.cached_tokens + usage.cache_write_tokens;
    usage.generated_tokens = count("output_tokens", usage.generated_tokens);
}
