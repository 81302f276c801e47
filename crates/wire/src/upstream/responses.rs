//! Responses, as a client.

use reflexd_chat::{Call, Finish, Message, Role, Tool};
use serde_json::{Value, json};

use super::assembler::Assembler;
use super::portable::{self, Piece};
use super::{Turn, items, openai_usage, text};

/// OpenAI refuses a lower limit.
const MIN_OUTPUT_TOKENS: usize = 16;

pub(super) fn request(turn: Turn<'_>) -> Value {
    let conversation = turn.conversation;
    let format = conversation.answer_schema.as_ref().map(|schema| {
        if portable::is_any_object(schema) {
            return json!({"type": "json_object"});
        }
        let mut format = portable::named_schema(schema);
        format["type"] = "json_schema".into();
        format
    });
    let mut body = json!({
        "model": turn.model,
        "input": conversation.messages.iter().flat_map(input_items).collect::<Value>(),
        "max_output_tokens": turn.max_tokens.map(|limit| limit.max(MIN_OUTPUT_TOKENS)),
        "text": format.map(|format| json!({"format": format})),
        "reasoning": conversation.effort.as_ref().map(|effort| json!({"effort": effort})),
        "temperature": turn.sampling.get("temperature"),
        "top_p": turn.sampling.get("top_p"),
        "store": false,
        "stream": turn.is_chat.then_some(true),
    });
    if !conversation.tools.is_empty() {
        body["tools"] = conversation.tools.iter().map(tool).collect();
        body["tool_choice"] = match portable::forced_tool(conversation) {
            Some(name) => json!({"type": "function", "name": name}),
            None => portable::call_mode(conversation),
        };
        body["parallel_tool_calls"] = conversation.calls.at_most_one.then_some(false).into();
    }
    body
}

/// Without `strict` a tool would be made so, and its optional parameters required.
fn tool(
    Tool {
        name,
        description,
        parameters,
        is_strict,
        ..
    }: &Tool,
) -> Value {
    json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": is_strict})
}

fn content(message: &Message) -> Value {
    let part = |piece| match piece {
        Piece::Text(text) => json!({"type": "input_text", "text": text}),
        Piece::Image(image) => {
            json!({"type": "input_image", "image_url": image.url, "detail": "auto"})
        }
    };
    if message.images.is_empty() {
        message.text.as_str().into()
    } else {
        portable::pieces(message).into_iter().map(part).collect()
    }
}

fn input_items(message: &Message) -> Vec<Value> {
    if message.role == Role::Tool {
        return vec![
            json!({"type": "function_call_output", "call_id": message.answers, "output": content(message)}),
        ];
    }
    let said = message.role != Role::Assistant || !message.text.is_empty();
    let said = said.then(|| json!({"role": message.role.name(), "content": content(message)}));
    let call = |Call {
                    id,
                    name,
                    arguments,
                }: &Call| json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments});
    said.into_iter()
        .chain(message.calls.iter().map(call))
        .collect()
}

pub(super) fn read_event(event: &Value, reply: &mut Assembler) -> Result<(), String> {
    let (slot, item, delta) = (
        &event["output_index"],
        &event["item"],
        text(&event["delta"]),
    );
    match text(&event["type"])
        .strip_prefix("response.")
        .unwrap_or_default()
    {
        "output_text.delta" | "refusal.delta" => reply.text(delta),
        "reasoning_text.delta" | "reasoning_summary_text.delta" => reply.reasoning(delta),
        "output_item.added" if item["type"] == "function_call" => {
            reply.call(slot, text(&item["call_id"]), text(&item["name"]))?;
        }
        "function_call_arguments.delta" => reply.arguments(slot, delta)?,
        "output_item.done" if item["type"] == "function_call" => read_call(slot, item, reply)?,
        kind @ ("completed" | "incomplete") => {
            // The event's name and the response's status can disagree, and either may be the one that tells of a cut.
            let status = event["response"]["status"]
                .as_str()
                .filter(|&status| status != "completed");
            read_outcome(status.unwrap_or(kind), &event["response"], reply);
        }
        "failed" => return Err("ended its reply with an error".into()),
        _ => {}
    }
    Ok(())
}

pub(super) fn read_whole(response: &Value, reply: &mut Assembler) -> Result<(), String> {
    for (slot, item) in items(&response["output"]).iter().enumerate() {
        let parts = items(&item["content"])
            .iter()
            .chain(items(&item["summary"]));
        let texts = parts.map(|part| part["text"].as_str().unwrap_or(text(&part["refusal"])));
        match text(&item["type"]) {
            "message" => texts.for_each(|text| reply.text(text)),
            "reasoning" => texts.for_each(|text| reply.reasoning(text)),
            "function_call" => read_call(&slot.into(), item, reply)?,
            _ => {}
        }
    }
    read_outcome(text(&response["status"]), response, reply);
    Ok(())
}

fn read_call(slot: &Value, item: &Value, reply: &mut Assembler) -> Result<(), String> {
    reply.call(slot, text(&item["call_id"]), text(&item["name"]))?;
    reply.whole_arguments(slot, text(&item["arguments"]))
}

/// Any other status leaves the reply unfinished, which is an error.
fn read_outcome(status: &str, response: &Value, reply: &mut Assembler) {
    reply.finish = match (status, text(&response["incomplete_details"]["reason"])) {
        ("completed", _) => Some(Finish::Stop),
        ("incomplete", "content_filter") => Some(Finish::Filtered),
        ("incomplete", _) => Some(Finish::Length),
        _ => None,
    };
    (reply.usage, reply.is_over) = (
        openai_usage(&response["usage"], "input_tokens", "output_tokens"),
        true,
    );
}
