//! `POST /v1/chat/completions`.

use reflexd_chat::{Conversation, Message, Prompt, Query, Role, ScoredToken, TokenText};
use reflexd_step::Sampling;
use serde::Serialize;
use serde_json::{Value, json};

use super::options::{self, MAX_TOP_LOGPROBS};
use super::reply::{EachToken, label};
use crate::ApiError;
use crate::field::Field;

const NO_TOOLS: &str = "this server does not call tools; describe them in the prompt instead";

pub(super) fn decode(request: &Field<'_>, defaults: Sampling) -> Result<Query, ApiError> {
    let field = request.require("messages")?;
    let messages: Vec<Message> = field.items()?.map(|item| message(&item)).collect::<Result<_, _>>()?;
    if messages.is_empty() {
        return Err(field.error("must hold at least one message"));
    }
    refuse_unsupported(request)?;
    let mut query = options::query(request, vec![Prompt::Chat(Conversation { messages })], defaults)?;
    let limit = |name| request.optional(name, |field| field.count(1..=i64::MAX));
    query.max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?);
    let top = request.optional("top_logprobs", |field| field.count(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
    query.sampling.logprobs = request.flag("logprobs")?.then_some(top);
    if top > 0 && query.sampling.logprobs.is_none() {
        return Err(ApiError::invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true."));
    }
    Ok(query)
}

/// Ignoring these would give a reply that looks right and is not what was asked for.
fn refuse_unsupported(request: &Field<'_>) -> Result<(), ApiError> {
    for (list, choice) in [("tools", "tool_choice"), ("functions", "function_call")] {
        if let Some(tools) = request.get(list).filter(|_| request.value[choice] != "none")
            && tools.items()?.next().is_some()
        {
            return Err(tools.unsupported(NO_TOOLS));
        }
        if let Some(choice) = request.get(choice).filter(|choice| choice.value != "none" && choice.value != "auto") {
            return Err(choice.unsupported(NO_TOOLS));
        }
    }
    match request.get("response_format") {
        Some(format) if format.require("type")?.string()? != "text" => {
            Err(format.unsupported("this server gives only text"))
        }
        _ => Ok(()),
    }
}

fn message(field: &Field<'_>) -> Result<Message, ApiError> {
    let role = field.require("role")?;
    let role = match role.string()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(role.error("must be system, developer, user, assistant or tool")),
    };
    if let Some(calls) = field.get("tool_calls")
        && calls.items()?.next().is_some()
    {
        return Err(calls.unsupported(NO_TOOLS));
    }
    let text = match role {
        Role::Assistant => field.optional("content", content)?.unwrap_or_default(),
        _ => content(&field.require("content")?)?,
    };
    Ok(Message { role, text })
}

fn content(field: &Field<'_>) -> Result<String, ApiError> {
    if let Ok(text) = field.string() {
        return Ok(text.to_owned());
    }
    let parts = field.items().map_err(|_| field.error("must be a string or an array of parts"))?;
    let texts = parts.map(|part| match part.require("type")?.string()? {
        kind @ ("text" | "refusal") => part.require(kind)?.string(),
        _ => Err(part.unsupported("this server reads only parts of type text")),
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

#[derive(Serialize)]
pub(super) struct Logprobs<'a> {
    content: EachToken<'a>,
    refusal: (),
}

impl<'a> Logprobs<'a> {
    pub(super) fn new(tokens: &'a [ScoredToken]) -> Self {
        Self { content: EachToken(tokens, scored), refusal: () }
    }
}

fn scored(token: &ScoredToken) -> Value {
    let entry = |text: &TokenText, logprob: f32| json!({"token": label(text), "logprob": logprob, "bytes": text.bytes});
    let Some(score) = &token.score else { return Value::Null };
    let mut picked = entry(&token.text, score.logprob);
    picked["top_logprobs"] = score.top.iter().map(|(text, logprob)| entry(text, *logprob)).collect();
    picked
}
