//! Anthropic's Messages API.

mod reply;

use reflexd_chat::{ApiError, Call, Conversation, Message, Query, Role};
use serde_json::{Value, json};

use self::reply::MessageEncoder;
use crate::content::{self, Parts, text};
use crate::conversation::{self, string_or_empty};
use crate::field::Field;
use crate::{Context, Encoder, options};

/// The other protocols have no flag for a tool's failure.
const ERROR_MARK: &str = "Error: ";

pub(crate) fn decode(
    request: &Field<'_>,
    context: &Context<'_>,
) -> Result<(Query, Box<dyn Encoder>), ApiError> {
    let (mut conversation, mut warnings) = (Conversation::default(), Vec::new());
    conversation.messages.extend(
        request
            .optional("system", text)?
            .map(|text| Message::new(Role::System, text)),
    );
    let field = request.require("messages")?;
    if field.items()?.next().is_none() {
        return Err(field.error("must hold at least one message"));
    }
    field
        .items()?
        .try_for_each(|message| add(&message, &mut conversation.messages))?;
    let prefill = conversation
        .messages
        .pop_if(|last| last.role == Role::Assistant && last.calls.is_empty());
    conversation.prefill = prefill.map(|last| last.text).unwrap_or_default();

    for tool in request.list("tools")? {
        match tool.optional("type", Field::string)?.unwrap_or("custom") {
            "custom" => conversation
                .tools
                .push(conversation::function(&tool, "", "input_schema")?),
            hosted => warnings.push(conversation::skipped_tool(hosted)),
        }
    }
    if let Some(choice) = request.get("tool_choice") {
        conversation.calls.at_most_one = choice.flag("disable_parallel_tool_use")?;
        match choice.require("type")? {
            kind if kind.value == "tool" => conversation::require_call_of(
                conversation::tool_name(&choice, "")?,
                &mut conversation,
            ),
            kind => conversation.calls.mode = conversation::call_mode(&kind)?,
        }
    }
    // In this protocol there is no thinking unless it is asked for.
    let thinking = request.optional("thinking", |thinking| thinking.require("type")?.string())?;
    conversation.thinking = Some(thinking.is_some_and(|kind| kind != "disabled"));
    let output = |name| {
        request
            .get("output_config")
            .and_then(|config| config.get(name))
    };
    conversation::set_effort(output("effort"), &mut conversation)?;
    if let Some(format) = output("format").or(request.get("output_format")) {
        conversation.answer_schema = conversation::answer_schema(&format, None)?;
    }

    if !conversation.prefill.is_empty() && conversation.is_forced() {
        return Err(
            field.error("cannot end with the assistant's text when a format or a call is required")
        );
    }

    let mut query = Query {
        warnings,
        ..conversation::query(request, conversation, context.sampling)?
    };
    query.max_tokens = request.optional("max_tokens", |field| field.count(0..=i64::MAX))?;
    query.stop = request
        .optional("stop_sequences", options::stop_strings)?
        .unwrap_or_default();
    Ok((query, Box::new(MessageEncoder::new(context.model))))
}

/// A user's message gives one message for each result in it, and one for its text.
fn add(field: &Field<'_>, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let (role, content) = (field.require("role")?, field.require("content")?);
    let role = match role.string()? {
        "system" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => return Err(role.error("must be user, assistant or system")),
    };
    let Ok(blocks) = content.items() else {
        messages.push(Message::new(role, text(&content)?));
        return Ok(());
    };
    let (mut message, mut parts, before) =
        (Message::new(role, ""), Parts::new(role), messages.len());
    for block in blocks {
        match (role, block.require("type")?.string()?) {
            (Role::User, "tool_result") => {
                let result =
                    block.optional("content", |result| content::message(Role::Tool, result))?;
                let mut result = result.unwrap_or_else(|| Message::new(Role::Tool, ""));
                if block.flag("is_error")? {
                    result.text.insert_str(0, ERROR_MARK);
                    result
                        .images
                        .iter_mut()
                        .for_each(|image| image.offset += ERROR_MARK.len());
                }
                messages.push(result.answering(block.optional("tool_use_id", Field::string)?));
            }
            (Role::Assistant, "tool_use") => {
                let (name, arguments) = (
                    block.require("name")?.string()?.to_owned(),
                    block.require("input")?.value.to_string(),
                );
                message.calls.push(Call {
                    id: string_or_empty(&block, "id")?,
                    name,
                    arguments,
                });
            }
            (Role::Assistant, "thinking") => {
                message.reasoning += block.require("thinking")?.string()?
            }
            (Role::Assistant, "redacted_thinking") => {}
            _ => parts.add(&block)?,
        }
    }
    if !parts.is_empty() || messages.len() == before {
        messages.push(Message {
            reasoning: message.reasoning,
            calls: message.calls,
            ..parts.into_message()
        });
    }
    Ok(())
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    let kind = match crate::http_status(error.kind) {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        _ => "api_error",
    };
    // Claude Code looks for these words and numbers, and only then compacts its history.
    let opening = error.overflow.map(|(tokens, context)| {
        format!(
            "prompt is too long: {tokens} tokens > {} maximum. ",
            context - 1
        )
    });
    json!({"type": "error", "error": {"type": kind, "message": opening.unwrap_or_default() + &error.message}})
}

pub fn count_body(tokens: usize) -> Value {
    json!({"input_tokens": tokens})
}
