//! Reads a reply of OpenAI's chat completions.

use reflexd_chat::FinishReason;
use serde_json::Value;

use super::assembler::Assembler;
use super::json::{items, text};
use super::usage::{openai_usage, reported_cost};
use crate::id::random_id;
use crate::passback::extra_content;

pub(super) fn read_chunk(chunk: &Value, reply: &mut Assembler) -> Result<(), String> {
    read(chunk, "delta", reply)
}

pub(super) fn read_whole(body: &Value, reply: &mut Assembler) -> Result<(), String> {
    read(body, "message", reply)
}

/// A chunk and a whole reply differ only in the member of the choice that holds the content.
fn read(body: &Value, content_member: &str, reply: &mut Assembler) -> Result<(), String> {
    if let Some(usage) = openai_usage(&body["usage"], "prompt_tokens", "completion_tokens") {
        reply.usage = Some(usage);
        reply.reported_usd = reported_cost(&body["usage"]);
    }

    let choice = &body["choices"][0];
    let content = &choice[content_member];
    let reasoning = content["reasoning_content"].as_str();
    reply.push_reasoning(reasoning.unwrap_or(text(&content["reasoning"])));
    for detail in items(&content["reasoning_details"]) {
        reply.passback.push_detail(detail);
    }
    if let Some(item) = extra_content(content, None) {
        reply.passback.push(item);
    }
    reply.push_text(text(&content["content"]));
    reply.push_refusal(text(&content["refusal"]));
    for (position, call) in items(&content["tool_calls"]).iter().enumerate() {
        read_call(position, call, reply)?;
    }

    read_finish_reason(text(&choice["finish_reason"]), reply);
    Ok(())
}

fn read_call(position: usize, call: &Value, reply: &mut Assembler) -> Result<(), String> {
    let index = call.get("index").cloned().unwrap_or(position.into());
    let function = &call["function"];
    let name = text(&function["name"]);
    // Gemini sends each call whole, and may give it neither an index nor an id of its own.
    let is_whole = !name.is_empty() && text(&function["arguments"]).starts_with('{');
    let id = match text(&call["id"]) {
        "" if is_whole && reply.has_whole_arguments(&index) => random_id("call_"),
        id => id.to_owned(),
    };

    if let Some(item) = extra_content(call, Some(reply.position_for(&index, &id, name))) {
        reply.passback.push(item);
    }
    reply.start_call(&index, &id, name)?;
    match &function["arguments"] {
        object @ Value::Object(_) => reply.push_arguments(&index, &object.to_string()),
        fragment => reply.push_arguments(&index, text(fragment)),
    }
}

fn read_finish_reason(reason: &str, reply: &mut Assembler) {
    // Gemini adds its own word after a colon, or sends that alone.
    let (reason, _) = reason.split_once(':').unwrap_or((reason, ""));
    let finish = match reason.to_lowercase().as_str() {
        "" => return,
        "error" | "abort" | "aborted" | "insufficient_system_resource" | "malformed_response" => {
            return reply.discard("ended its reply with an error");
        }
        "function_call_filter" | "malformed_function_call" | "unexpected_tool_call" => {
            return reply.discard("withheld a call that was malformed");
        }
        "stop" | "tool_calls" | "function_call" | "eos" | "eos_token" | "end_turn"
        | "stop_sequence" => FinishReason::Stop,
        "content_filter" | "safety" | "recitation" | "blocklist" | "prohibited_content"
        | "spii" => FinishReason::Filtered,
        // Whatever else stopped it, the reply is incomplete.
        _ => FinishReason::Length,
    };
    reply.finish = Some(finish);
}
