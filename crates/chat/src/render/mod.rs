//! Turns a conversation into a prompt's text, so that each turn's prompt starts with the one before.

mod built_in;
mod repairs;
mod template;
#[cfg(test)]
mod tests;
mod to_json;
mod traits;

use minijinja::Error;
use serde_json::{Map, Value, json};

pub use self::template::Template;
use self::traits::Traits;
use crate::dialect::{CallSyntax, Dialect};
use crate::{Call, Conversation, Message, Tool};

pub(crate) struct Renderer {
    template: Template,
    traits: Traits,
}

impl Renderer {
    pub(crate) fn new(template: Template, source: &str) -> Self {
        Self {
            traits: Traits::probe(&template, source),
            template,
        }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        Dialect {
            calls: self.traits.calls.unwrap_or(CallSyntax::JsonInTags),
            reasoning: self.traits.reasoning,
        }
    }

    pub(crate) fn describe_calls(&self) -> &'static str {
        match self.traits.calls {
            None => "the built-in rendering",
            Some(CallSyntax::JsonInTags) => "JSON in tags",
            Some(CallSyntax::Xml) => "XML parameters",
            Some(CallSyntax::Llama3) => "Llama 3's bare JSON",
            Some(CallSyntax::Gemma4) => "Gemma 4's syntax",
        }
    }

    /// `protect` is applied to all that the client wrote.
    pub(crate) fn render(
        &self,
        conversation: &Conversation,
        protect: impl Fn(&str) -> String,
    ) -> Result<String, Error> {
        let messages = repairs::fit(conversation, &self.traits);
        // Reasoning that stays in the history keeps the next prompt an extension of this one.
        let mut variables = Map::from_iter([
            ("preserve_thinking".into(), true.into()),
            ("clear_thinking".into(), false.into()),
        ]);
        let thinking = if conversation.prefill.is_empty() {
            conversation.thinking
        } else {
            Some(false)
        };
        variables.extend(thinking.map(|on| ("enable_thinking".into(), on.into())));
        variables.extend(
            conversation
                .effort
                .as_deref()
                .map(|effort| ("reasoning_effort".into(), effort.into())),
        );
        variables.extend(conversation.template_variables.clone());
        let tools = if self.traits.calls.is_some() {
            &conversation.tools[..]
        } else {
            &[]
        };
        variables.extend(standard_variables(&messages, tools, self.traits.calls));

        let mut variables = Value::Object(variables);
        protect_all(&mut variables, &protect);
        Ok(self.template.render(&variables)? + &protect(&conversation.prefill))
    }
}

/// What `transformers` gives every template.
fn standard_variables(
    messages: &[Message],
    tools: &[Tool],
    syntax: Option<CallSyntax>,
) -> [(String, Value); 4] {
    let tools = (!tools.is_empty()).then(|| tools.iter().map(tool_value).collect::<Value>());
    [
        (
            "messages".into(),
            messages
                .iter()
                .map(|message| message_value(message, syntax))
                .collect(),
        ),
        ("tools".into(), tools.into()),
        ("documents".into(), Value::Null),
        ("add_generation_prompt".into(), true.into()),
    ]
}

fn tool_value(tool: &Tool) -> Value {
    json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters}})
}

/// Templates test for the presence of these members, so empty ones are left out.
fn message_value(message: &Message, syntax: Option<CallSyntax>) -> Value {
    let mut value = json!({"role": message.role.name(), "content": message.text});
    if !message.reasoning.is_empty() {
        value["reasoning_content"] = message.reasoning.as_str().into();
    }
    if !message.calls.is_empty() {
        let call = |call: &Call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments(call, syntax)}});
        value["tool_calls"] = message.calls.iter().map(call).collect();
    }
    if let Some(id) = &message.answers {
        value["tool_call_id"] = id.as_str().into();
    }
    value
}

/// Parsing undoes a client's minifying. What does not parse is shown as it is.
fn arguments(call: &Call, syntax: Option<CallSyntax>) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(object @ Value::Object(_)) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        // This syntax can show nothing but parameters.
        _ if syntax == Some(CallSyntax::Xml) => json!({"arguments": call.arguments}),
        _ => call.arguments.as_str().into(),
    }
}

fn protect_all(value: &mut Value, protect: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = protect(text),
        Value::Array(items) => items.iter_mut().for_each(|item| protect_all(item, protect)),
        Value::Object(members) => {
            members
                .values_mut()
                .for_each(|member| protect_all(member, protect));
            *members = std::mem::take(members)
                .into_iter()
                .map(|(key, member)| (protect(&key), member))
                .collect();
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
