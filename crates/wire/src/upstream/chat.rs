//! Chat completions, as a client.

use reflexd_chat::{Call, Finish, Message, Role, Tool};
use serde_json::{Value, json};

use super::assembler::Assembler;
use super::portable::{self, Piece};
use super::{Turn, items, openai_usage, text};

const MAX_STOP_STRINGS: usize = 4;

pub(super) fn request(turn: Turn<'_>) -> Value {
    let conversation = turn.conversation;
    let format =
        conversation
            .answer_schema
            .as_ref()
            .map(|schema| match portable::is_any_object(schema) {
                true => json!({"type": "json_object"}),
                false => {
                    json!({"type": "json_schema", "json_schema": portable::named_schema(schema)})
                }
            });
    let mut body = json!({
        "model": turn.model,
        "messages": messages(&conversation.messages),
        "max_completion_tokens": turn.max_tokens,
        "response_format": format,
        "reasoning_effort": conversation.effort,
        "stop": (1..=MAX_STOP_STRINGS).contains(&turn.stop.len()).then_some(turn.stop),
        "store": false,
        "stream": turn.is_chat.then_some(true),
        "stream_options": turn.is_chat.then(|| json!({"include_usage": true})),
    });
    if !conversation.tools.is_empty() {
        body["tools"] = conversation.tools.iter().map(tool).collect();
        body["tool_choice"] = match portable::forced_tool(conversation) {
            Some(name) => json!({"type": "function", "function": {"name": name}}),
            None => portable::call_mode(conversation),
        };
        body["parallel_tool_calls"] = conversation.calls.at_most_one.then_some(false).into();
    }
    turn.sampling
        .iter()
        .for_each(|(name, value)| body[name] = value.clone());
    body
}

fn tool(
    Tool {
        name,
        description,
        parameters,
        is_strict,
        ..
    }: &Tool,
) -> Value {
    let mut function = json!({"name": name, "description": description, "parameters": parameters});
    if *is_strict {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

fn part(piece: Piece<'_>) -> Value {
    match piece {
        Piece::Text(text) => json!({"type": "text", "text": text}),
        Piece::Image(image) => json!({"type": "image_url", "image_url": {"url": image.url}}),
    }
}

fn messages(history: &[Message]) -> Vec<Value> {
    let mut messages = Vec::new();
    for run in history.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        messages.extend(run.iter().map(message));
        // A tool's message can hold no image, and none may come between two results.
        let results = run.iter().filter(|message| message.role == Role::Tool);
        let images: Vec<Value> = results
            .flat_map(|result| &result.images)
            .map(Piece::Image)
            .map(part)
            .collect();
        if !images.is_empty() {
            messages.push(json!({"role": "user", "content": images}));
        }
    }
    messages
}

fn message(message: &Message) -> Value {
    let call = |Call {
                    id,
                    name,
                    arguments,
                }: &Call| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let mut value = json!({"role": message.role.name(), "content": message.text});
    match message.role {
        Role::Tool => value["tool_call_id"] = message.answers.as_deref().into(),
        Role::Assistant if !message.calls.is_empty() => {
            value["content"] = Some(&*message.text).filter(|text| !text.is_empty()).into();
            value["tool_calls"] = message.calls.iter().map(call).collect();
        }
        Role::User if !message.images.is_empty() => {
            value["content"] = portable::pieces(message).into_iter().map(part).collect();
        }
        _ => {}
    }
    value
}

/// A chunk and a whole reply differ only in the `key` that their choice's content has.
pub(super) fn read(body: &Value, key: &str, reply: &mut Assembler) -> Result<(), String> {
    reply.usage =
        openai_usage(&body["usage"], "prompt_tokens", "completion_tokens").or(reply.usage);
    let choice = &body["choices"][0];
    let content = &choice[key];
    reply.reasoning(
        content["reasoning_content"]
            .as_str()
            .unwrap_or(text(&content["reasoning"])),
    );
    reply.text(text(&content["content"]));
    reply.text(text(&content["refusal"]));
    for (place, call) in items(&content["tool_calls"]).iter().enumerate() {
        let slot = call.get("index").cloned().unwrap_or(place.into());
        reply.call(&slot, text(&call["id"]), text(&call["function"]["name"]))?;
        match &call["function"]["arguments"] {
            object @ Value::Object(_) => reply.arguments(&slot, &object.to_string())?,
            fragment => reply.arguments(&slot, text(fragment))?,
        }
    }
    match &*text(&choice["finish_reason"]).to_lowercase() {
        "" => {}
        "error" | "abort" | "insufficient_system_resource" => {
            return Err("ended its reply with an error".into());
        }
        "stop" | "tool_calls" | "function_call" | "eos" | "eos_token" | "end_turn"
        | "stop_sequence" => {
            reply.finish = Some(Finish::Stop);
        }
        "content_filter" => reply.finish = Some(Finish::Filtered),
        // Whatever else stopped it, the reply is incomplete.
        _ => reply.finish = Some(Finish::Length),
    }
    Ok(())
}
