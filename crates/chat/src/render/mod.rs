//! Turns a conversation into a prompt's text, so that each turn's prompt extends the one before.

mod built_in;
mod capabilities;
mod normalize;
mod python;
mod template;
#[cfg(test)]
mod tests;
mod to_json;
mod variables;

use minijinja::Error;
use serde_json::Value;

use self::capabilities::{Capabilities, ToolSupport};
pub use self::template::Template;
use crate::conversation::Conversation;
use crate::reply_format::{CallSyntax, ReplyFormat};

pub(crate) struct Renderer {
    template: Template,
    capabilities: Capabilities,
}

impl Renderer {
    pub(crate) fn new(template: Template, source: &str) -> Self {
        Self {
            capabilities: Capabilities::probe(&template, source),
            template,
        }
    }

    pub(crate) fn reply_format(&self) -> ReplyFormat {
        ReplyFormat {
            calls: self.capabilities.tools.syntax(),
            reasoning: self.capabilities.reasoning,
        }
    }

    pub(crate) fn describe_calls(&self) -> &'static str {
        if self.capabilities.tools == ToolSupport::None {
            return "the built-in rendering";
        }
        match self.capabilities.tools.syntax() {
            CallSyntax::JsonInTags => "JSON in tags",
            CallSyntax::Xml => "XML parameters",
            CallSyntax::Llama3 => "Llama 3's bare JSON",
            CallSyntax::Gemma4 => "Gemma 4's syntax",
        }
    }

    /// `escape` is applied to all that the client wrote.
    pub(crate) fn render(
        &self,
        conversation: &Conversation,
        escape: impl Fn(&str) -> String,
    ) -> Result<String, Error> {
        let messages = normalize::normalize_messages(conversation, &self.capabilities);
        let syntax = self.capabilities.tools.syntax();
        let tools = match self.capabilities.tools {
            ToolSupport::Full(_) | ToolSupport::CallsInContent => conversation.tools.as_slice(),
            // The built-in rendering has already put the tools into the messages.
            ToolSupport::None => &[],
        };

        let mut variables = variables::switches(conversation);
        variables.extend(variables::standard(&messages, tools, syntax));
        let mut variables = Value::Object(variables);
        escape_all(&mut variables, &escape);

        let mut text = self.template.render(&variables)?;
        text.push_str(&escape(&conversation.prefill));
        Ok(text)
    }
}

/// Escapes every string in `value`, and every key.
fn escape_all(value: &mut Value, escape: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = escape(text),
        Value::Array(items) => {
            for item in items {
                escape_all(item, escape);
            }
        }
        Value::Object(members) => {
            for (key, mut member) in std::mem::take(members) {
                escape_all(&mut member, escape);
                members.insert(escape(&key), member);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
