//! `POST /v1/chat/completions`.

use reflexd_chat::{ApiError, Call, Conversation, Message, Query, Role, ScoredToken, TokenText};
use reflexd_step::Sampling;
use serde::Serialize;
use serde_json::{Value, json};

use super::MAX_TOP_LOGPROBS;
use super::reply::{EachToken, label};
use crate::content::{self, text};
use crate::conversation::{self, string_or_empty};
use crate::field::Field;

pub(crate) fn decode(request: &Field<'_>, defaults: &Sampling) -> Result<Query, ApiError> {
    let field = request.require("messages")?;
    let messages: Vec<Message> = field
        .items()?
        .map(|item| message(&item))
        .collect::<Result<_, _>>()?;
    if messages.is_empty() {
        return Err(field.error("must hold at least one message"));
    }
    if let Some(old) = ["functions", "function_call"]
        .into_iter()
        .find_map(|name| request.get(name).filter(|old| *old.value != json!([])))
    {
        return Err(old.unsupported("use `tools` and `tool_choice`"));
    }
    let (mut conversation, mut warnings) = (
        Conversation {
            messages,
            ..Conversation::default()
        },
        Vec::new(),
    );
    for tool in request.list("tools")? {
        match tool.optional("type", Field::string)?.unwrap_or("function") {
            "function" => conversation.tools.push(conversation::function(
                &tool.require("function")?,
                "",
                "parameters",
            )?),
            "custom" => return Err(tool.unsupported("custom tools are served by /v1/responses")),
            hosted => warnings.push(conversation::skipped_tool(hosted)),
        }
    }
    request.optional("tool_choice", |choice| {
        tool_choice(choice, &mut conversation)
    })?;
    let schema = request.optional("response_format", |format| {
        conversation::answer_schema(format, Some("json_schema"))
    })?;
    conversation.answer_schema = schema.flatten();
    conversation::set_effort(request.get("reasoning_effort"), &mut conversation)?;

    let mut query = Query {
        warnings,
        ..conversation::query(request, conversation, defaults)?
    };
    let limit = |name| request.optional(name, |field| field.count(1..=i64::MAX));
    query.max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?);
    let top = request
        .optional("top_logprobs", |field| field.count(0..=MAX_TOP_LOGPROBS))?
        .unwrap_or(0);
    query.sampling.logprobs = request.flag("logprobs")?.then_some(top);
    if top > 0 && query.sampling.logprobs.is_none() {
        return Err(ApiError::invalid(
            "top_logprobs",
            "`top_logprobs` needs `logprobs` to be true.",
        ));
    }
    Ok(query)
}

fn tool_choice(choice: &Field<'_>, conversation: &mut Conversation) -> Result<(), ApiError> {
    let name = |tool: &Field<'_>| conversation::tool_name(&tool.require("function")?, "");
    if !choice.value.is_object() {
        conversation.calls.mode = conversation::call_mode(choice)?;
    } else if let Some(allowed) = choice.get("allowed_tools") {
        conversation.calls.mode = conversation::call_mode(&allowed.require("mode")?)?;
        conversation.calls.only = Some(
            allowed
                .list("tools")?
                .iter()
                .map(name)
                .collect::<Result<_, _>>()?,
        );
    } else {
        conversation::require_call_of(name(choice)?, conversation);
    }
    Ok(())
}

fn message(field: &Field<'_>) -> Result<Message, ApiError> {
    let (role, said) = (field.require("role")?, |role| {
        content::message(role, &field.require("content")?)
    });
    match role.string()? {
        "system" | "developer" => said(Role::System),
        "user" => said(Role::User),
        "tool" => Ok(said(Role::Tool)?.answering(field.optional("tool_call_id", Field::string)?)),
        "assistant" => {
            // Routers rename the first to the second.
            let reasoning = ["reasoning_content", "reasoning"]
                .into_iter()
                .find_map(|name| field.value[name].as_str());
            Ok(Message {
                reasoning: reasoning.unwrap_or_default().to_owned(),
                calls: field
                    .list("tool_calls")?
                    .iter()
                    .map(call)
                    .collect::<Result<_, _>>()?,
                ..Message::new(
                    Role::Assistant,
                    field.optional("content", text)?.unwrap_or_default(),
                )
            })
        }
        _ => Err(role.error("must be system, developer, user, assistant or tool")),
    }
}

fn call(field: &Field<'_>) -> Result<Call, ApiError> {
    let function = field.require("function")?;
    let arguments = function.get("arguments").map(|field| {
        field
            .value
            .as_str()
            .map_or_else(|| field.value.to_string(), str::to_owned)
    });
    Ok(Call {
        id: string_or_empty(field, "id")?,
        name: function.require("name")?.string()?.to_owned(),
        arguments: arguments.unwrap_or_default(),
    })
}

#[derive(Serialize)]
pub(super) struct Logprobs<'a> {
    content: EachToken<'a>,
    refusal: (),
}

impl<'a> Logprobs<'a> {
    pub(super) fn new(tokens: &'a [ScoredToken]) -> Self {
        Self {
            content: EachToken(tokens, scored),
            refusal: (),
        }
    }
}

fn scored(token: &ScoredToken) -> Value {
    let entry = |text: &TokenText, logprob: f32| json!({"token": label(text), "logprob": logprob, "bytes": text.bytes});
    let Some(score) = &token.score else {
        return Value::Null;
    };
    let mut picked = entry(&token.text, score.logprob);
    picked["top_logprobs"] = score
        .top
        .iter()
        .map(|(text, logprob)| entry(text, *logprob))
        .collect();
    picked
}
