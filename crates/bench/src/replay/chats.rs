//! Reads a list of chat messages as a task.

use anyhow::{Context, bail};
use serde_json::Value;

use super::task::{self, Task};

pub(super) fn is_message(value: &Value) -> bool {
    value["role"].is_string()
}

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

/// The server's replies take the place of the recorded ones. So a tool's result answers no call
/// that the server made, and is sent as the user's words. The tools are sent as text too, which
/// gives every server the same prompt.
pub(super) fn task(messages: &[Value], tools: &Value) -> anyhow::Result<Task> {
    let mut system_texts = Vec::new();
    // Each group has the texts between two of the assistant's messages.
    let mut groups: Vec<Vec<String>> = Vec::new();
    let mut current_group = Vec::new();

    for (message, number) in messages.iter().zip(1..) {
        let role = message["role"]
            .as_str()
            .with_context(|| format!("message {number} has no role"))?;
        let text = text_of(&message["content"]);
        let is_at_start = groups.is_empty() && current_group.is_empty();
        match role {
            "assistant" => groups.push(std::mem::take(&mut current_group)),
            "system" | "developer" if is_at_start => system_texts.push(text),
            "system" | "developer" | "user" | "tool" | "function" => {
                if !text.is_empty() {
                    current_group.push(text);
                }
            }
            other => bail!("message {number} has the unknown role {other:?}"),
        }
    }
    groups.push(current_group);

    if !tools.is_null() {
        system_texts.push(format!("# Tools\n{tools}"));
    }
    let system = if system_texts.is_empty() {
        None
    } else {
        Some(system_texts.join("\n\n"))
    };
    let user_messages = groups
        .iter()
        .filter(|texts| !texts.is_empty())
        .map(|texts| texts.join("\n\n"))
        .collect();
    Ok(task::chat(system.as_deref(), user_messages))
}
