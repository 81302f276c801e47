//! Input items as messages. One turn of the assistant is several items. Their ids are random, so they stay out.

use reflexd_chat::{ApiError, Call, Message, Role, Tool};
use serde_json::json;

use super::tools::prefix;
use crate::content::{self, text};
use crate::conversation::string_or_empty;
use crate::field::Field;

pub(super) fn add(item: &Field<'_>, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    match item.optional("type", Field::string)?.unwrap_or("message") {
        "message" => {
            let (role, said) = (item.require("role")?, item.require("content")?);
            match role.string()? {
                "system" | "developer" => messages.push(content::message(Role::System, &said)?),
                "user" => messages.push(content::message(Role::User, &said)?),
                "assistant" => {
                    turn(messages, |turn| {
                        turn.text.is_empty() && turn.calls.is_empty()
                    })
                    .text = text(&said)?
                }
                _ => return Err(role.error("must be system, developer, user or assistant")),
            }
        }
        "reasoning" => {
            let [content, summary] = ["content", "summary"].map(|name| item.optional(name, text));
            if let Some(reasoning) = content?
                .into_iter()
                .chain(summary?)
                .find(|text| !text.is_empty())
            {
                turn(messages, |_| false).reasoning = reasoning;
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => string_or_empty(item, "arguments")?,
                _ => json!({Tool::INPUT: string_or_empty(item, "input")?}).to_string(),
            };
            let name = prefix(item.optional("namespace", Field::string)?)
                + item.require("name")?.string()?;
            turn(messages, |_| true).calls.push(Call {
                id: string_or_empty(item, "call_id")?,
                name,
                arguments,
            });
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = content::message(Role::Tool, &item.require("output")?)?;
            messages.push(result.answering(item.optional("call_id", Field::string)?));
        }
        // Another provider ran it, and its findings are in the message that follows.
        "web_search_call" => {}
        "item_reference" => {
            return Err(item.unsupported("send the item itself, or use `previous_response_id`"));
        }
        _ => {
            return Err(item.unsupported(
                "this server reads messages, reasoning, and function and custom tool calls",
            ));
        }
    }
    Ok(())
}

/// The assistant's turn that is under way, if it `has_room`, or else a new one.
fn turn(messages: &mut Vec<Message>, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    let last = messages.pop_if(|last| last.role == Role::Assistant && has_room(last));
    messages.push_mut(last.unwrap_or_else(|| Message::new(Role::Assistant, "")))
}
