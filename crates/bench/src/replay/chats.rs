//! Makes turns of chat messages, and of recorded requests in any protocol.

use std::sync::Arc;

use anyhow::{Context as _, anyhow, bail};
use reflexd_chat::{LOCAL, Prompt as Asked};
use reflexd_wire::responses::NoStore;
use reflexd_wire::upstream::{self, Api};
use reflexd_wire::{Context, Protocol};
use serde_json::{Map, Value, json};

use super::{Prompt, Task, Turn};

fn text_of(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts
            .iter()
            .map(|part| text_of(part.get("text").unwrap_or(&part["content"])))
            .collect(),
        other => other.to_string(),
    }
}

/// The server's replies take the place of the recorded ones. So tool results answer no call of its own, and go as the
/// user's words. Tools go as text too, which gives every server the same prompt.
pub(super) fn conversation(messages: &[Value], tools: &Value) -> anyhow::Result<Task> {
    let (mut system, mut inputs) = (Vec::new(), vec![Vec::new()]);
    for (message, number) in messages.iter().zip(1..) {
        let text = text_of(&message["content"]);
        match message["role"]
            .as_str()
            .with_context(|| format!("message {number} has no role"))?
        {
            "assistant" => inputs.push(Vec::new()),
            "system" | "developer" if inputs == [Vec::<String>::new()] => system.push(text),
            "system" | "developer" | "user" | "tool" | "function" => {
                inputs
                    .last_mut()
                    .filter(|_| !text.is_empty())
                    .into_iter()
                    .for_each(|input| input.push(text.clone()));
            }
            other => bail!("message {number} has the unknown role {other:?}"),
        }
    }
    system.extend((!tools.is_null()).then(|| format!("# Tools\n{tools}")));
    let mut opening =
        (!system.is_empty()).then(|| json!({"role": "system", "content": system.join("\n\n")}));
    let turn = |texts: Vec<String>| {
        let messages = opening
            .take()
            .into_iter()
            .chain([json!({"role": "user", "content": texts.join("\n\n")})]);
        Turn {
            prompt: Prompt::Next(messages.collect()),
            output_tokens: None,
        }
    };
    Ok(inputs
        .into_iter()
        .filter(|texts| !texts.is_empty())
        .map(turn)
        .collect())
}

/// As a chat completion. `None` for a text completion.
pub(super) fn recorded(
    protocol: Protocol,
    body: &Value,
    reply: &Value,
) -> anyhow::Result<Option<Turn>> {
    let (store, caller) = (Arc::new(NoStore), &Arc::default());
    let context = Context {
        model: LOCAL,
        routed_models: &[],
        now: 0,
        sampling: &Default::default(),
        store,
        caller,
    };
    let query = protocol
        .decode(body.to_string().as_bytes(), &context)
        .map_err(|error| anyhow!(error.message))?
        .query;
    let Some(Asked::Chat(conversation)) = query.prompts.first() else {
        return Ok(None);
    };
    let turn = upstream::Turn {
        model: None,
        conversation,
        sampling: &Map::new(),
        stop: &[],
        max_tokens: None,
        is_chat: false,
    };
    let body = Api::Chat
        .request(turn)
        .map_err(|cause| anyhow!("a chat completion {cause}"))?;
    let output_tokens = ["completion_tokens", "output_tokens"]
        .into_iter()
        .find_map(|name| reply["usage"][name].as_u64());
    Ok(Some(Turn {
        prompt: Prompt::Recorded(body),
        output_tokens: output_tokens.map(|tokens| tokens as usize),
    }))
}
