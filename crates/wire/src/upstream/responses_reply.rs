//! Reads a reply of OpenAI's Responses API.

use reflexd_chat::FinishReason;
use serde_json::Value;

use super::assembler::Assembler;
use super::json::{items, text};
use super::usage::{openai_usage, reported_cost};
use crate::passback::{encrypted_reasoning, phase};

pub(super) fn read_event(event: &Value, reply: &mut Assembler) -> Result<(), String> {
    let Some(name) = text(&event["type"]).strip_prefix("response.") else {
        return Ok(());
    };
    let index = &event["output_index"];
    let item = &event["item"];
    let delta = text(&event["delta"]);

    match name {
        "output_text.delta" => reply.push_text(delta),
        "refusal.delta" => reply.push_refusal(delta),
        "reasoning_text.delta" | "reasoning_summary_text.delta" => reply.push_reasoning(delta),
        "output_item.added" if item["type"] == "function_call" => {
            reply.start_call(index, text(&item["call_id"]), text(&item["name"]))?;
        }
        "output_item.added" if item["type"] == "reasoning" => reply.emit_passback(),
        "output_item.done" if item["type"] == "reasoning" => read_encrypted(item, reply),
        "output_item.added" | "output_item.done" if item["type"] == "message" => {
            read_phase(item, reply);
        }
        "function_call_arguments.delta" => reply.push_arguments(index, delta)?,
        "output_item.done" if item["type"] == "function_call" => read_call(index, item, reply)?,
        "completed" | "incomplete" => {
            // The event's name and the response's status can disagree, and either may be the one
            // that tells of a cut.
            let response = &event["response"];
            let status = match response["status"].as_str() {
                None | Some("completed") => name,
                Some(status) => status,
            };
            read_outcome(status, response, reply);
        }
        "failed" => return Err("ended its reply with an error".into()),
        _ => {}
    }
    Ok(())
}

pub(super) fn read_whole(response: &Value, reply: &mut Assembler) -> Result<(), String> {
    for (index, item) in items(&response["output"]).iter().enumerate() {
        match text(&item["type"]) {
            "message" => {
                read_phase(item, reply);
                for part in items(&item["content"]) {
                    reply.push_text(text(&part["text"]));
                    reply.push_refusal(text(&part["refusal"]));
                }
            }
            "reasoning" => {
                reply.emit_passback();
                for text in part_texts(item) {
                    reply.push_reasoning(text);
                }
                read_encrypted(item, reply);
            }
            "function_call" => read_call(&index.into(), item, reply)?,
            _ => {}
        }
    }
    read_outcome(text(&response["status"]), response, reply);
    Ok(())
}

/// The text of each part of an item's content, and then of its summary.
fn part_texts(item: &Value) -> impl Iterator<Item = &str> {
    let content = items(&item["content"]);
    let summary = items(&item["summary"]);
    content
        .iter()
        .chain(summary)
        .map(|part| text(&part["text"]))
}

/// Only the item that is done has all of its encrypted content.
fn read_encrypted(item: &Value, reply: &mut Assembler) {
    if let Some(reasoning) = encrypted_reasoning(item) {
        reply.passback.push(reasoning);
    }
}

fn read_phase(item: &Value, reply: &mut Assembler) {
    if let Some(phase) = phase(item) {
        reply.passback.push_phase(phase);
    }
}

fn read_call(index: &Value, item: &Value, reply: &mut Assembler) -> Result<(), String> {
    reply.start_call(index, text(&item["call_id"]), text(&item["name"]))?;
    reply.set_arguments(index, text(&item["arguments"]))
}

fn read_outcome(status: &str, response: &Value, reply: &mut Assembler) {
    let reason = text(&response["incomplete_details"]["reason"]);
    reply.finish = match status {
        "completed" => Some(FinishReason::Stop),
        "incomplete" if reason == "content_filter" => Some(FinishReason::Filtered),
        "incomplete" => Some(FinishReason::Length),
        // Any other status leaves the reply unfinished, which is an error at its end.
        _ => None,
    };
    reply.usage = openai_usage(&response["usage"], "input_tokens", "output_tokens");
    reply.reported_usd = reported_cost(&response["usage"]);
    reply.is_over = true;
}
