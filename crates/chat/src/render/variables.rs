//! Builds the variables that a chat template reads, in the shapes that `transformers` gives them.

use serde_json::{Map, Value, json};

use crate::conversation::{Conversation, Message, Tool, ToolCall};
use crate::reply_format::CallSyntax;

/// The variables that control reasoning, and those that the client set by name.
pub(super) fn switches(conversation: &Conversation) -> Map<String, Value> {
    let mut variables = Map::new();
    // Reasoning that stays in the history keeps the next prompt an extension of this one.
    variables.insert("preserve_thinking".into(), true.into());
    variables.insert("clear_thinking".into(), false.into());

    if !conversation.prefill.is_empty() {
        // A prefill is the start of the answer, so no reasoning can come before it.
        variables.insert("enable_thinking".into(), false.into());
    } else if let Some(thinking) = conversation.thinking {
        variables.insert("enable_thinking".into(), thinking.into());
    }
    if let Some(effort) = &conversation.effort {
        variables.insert("reasoning_effort".into(), effort.as_str().into());
    }
    variables.extend(conversation.template_variables.clone());
    variables
}

/// The variables that `transformers` gives every template.
pub(super) fn standard(
    messages: &[Message],
    tools: &[Tool],
    syntax: CallSyntax,
) -> Map<String, Value> {
    let messages = messages
        .iter()
        .map(|message| message_value(message, syntax))
        .collect();
    let tools = if tools.is_empty() {
        Value::Null
    } else {
        tools.iter().map(tool_value).collect()
    };
    Map::from_iter([
        ("messages".into(), messages),
        ("tools".into(), tools),
        ("documents".into(), Value::Null),
        ("add_generation_prompt".into(), true.into()),
    ])
}

pub(super) fn function_value(tool: &Tool) -> Value {
    json!({
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
    })
}

fn tool_value(tool: &Tool) -> Value {
    json!({"type": "function", "function": function_value(tool)})
}

/// Templates test whether a member is present, so empty ones are left out.
fn message_value(message: &Message, syntax: CallSyntax) -> Value {
    let mut value = json!({"role": message.role.name(), "content": message.text});
    if !message.reasoning.is_empty() {
        value["reasoning_content"] = message.reasoning.as_str().into();
    }
    if !message.calls.is_empty() {
        let calls = message.calls.iter().map(|call| call_value(call, syntax));
        value["tool_calls"] = calls.collect();
    }
    if let Some(id) = &message.tool_call_id {
        value["tool_call_id"] = id.as_str().into();
    }
    value
}

fn call_value(call: &ToolCall, syntax: CallSyntax) -> Value {
    json!({
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_value(call, syntax)},
    })
}

/// Parsing the arguments undoes a client's minifying. What does not parse is shown as it is.
pub(super) fn arguments_value(call: &ToolCall, syntax: CallSyntax) -> Value {
    if let Ok(object @ Value::Object(_)) = serde_json::from_str(&call.arguments) {
        object
    } else if call.arguments.trim().is_empty() {
        json!({})
    } else if syntax == CallSyntax::Xml {
        // This syntax can show nothing but parameters.
        json!({"arguments": call.arguments})
    } else {
        call.arguments.as_str().into()
    }
}
