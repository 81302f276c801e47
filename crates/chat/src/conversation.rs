//! A conversation and what its next turn may hold, whichever protocol it came in.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::attachment::Attachment;
use crate::passback::Passback;

/// The reasoning efforts of all the protocols, from least to most.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Stored runs hold this as JSON, so a field keeps its name, and a new one needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The start of the reply, which the model is to continue.
    pub prefill: String,
    pub tools: Vec<Tool>,
    pub calls: CallPolicy,
    /// The JSON schema that an answer must follow.
    pub answer_schema: Option<Value>,
    /// What the client has called that schema, and said of it. Each is empty if it has not.
    pub answer_name: String,
    pub answer_description: String,
    /// Whether the model should reason before it answers. `None` leaves that to the template.
    pub thinking: Option<bool>,
    pub effort: Option<String>,
    /// The template gets these as they are, and they override what the fields above imply.
    pub template_variables: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub text: String,
    /// They are in the order of their offsets.
    pub attachments: Vec<Attachment>,
    pub reasoning: String,
    /// Only its upstream can read it, so it is not stored.
    #[serde(skip)]
    pub passback: Passback,
    pub calls: Vec<ToolCall>,
    /// The id of the call that a tool's message answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self {
            role,
            text: text.into(),
            attachments: Vec::new(),
            reasoning: String::new(),
            passback: Passback::default(),
            calls: Vec::new(),
            tool_call_id: None,
        }
    }

    pub fn tool_result(call_id: Option<&str>, text: String) -> Self {
        Self::new(Role::Tool, text).answering(call_id)
    }

    pub fn answering(self, call_id: Option<&str>) -> Self {
        Self {
            tool_call_id: call_id.map(str::to_owned),
            ..self
        }
    }

    /// Puts `prefix` before the text, and keeps each attachment in its place.
    pub fn prepend(&mut self, prefix: &str) {
        self.insert(0, prefix);
    }

    /// The new text goes before an attachment at the same offset.
    pub fn insert(&mut self, offset: usize, text: &str) {
        self.text.insert_str(offset, text);
        for attachment in &mut self.attachments {
            if attachment.offset >= offset {
                attachment.offset += text.len();
            }
        }
    }

    /// Puts a note into the text in place of each attachment that `can_take` turns down.
    pub fn replace_attachments(&mut self, can_take: impl Fn(&Attachment) -> bool) {
        if self.attachments.iter().all(&can_take) {
            return;
        }
        let original = std::mem::take(&mut self.text);
        let mut copied = 0;
        for mut attachment in std::mem::take(&mut self.attachments) {
            self.text += &original[copied..attachment.offset];
            copied = attachment.offset;
            if can_take(&attachment) {
                attachment.offset = self.text.len();
                self.attachments.push(attachment);
                continue;
            }

            if !self.text.is_empty() && !self.text.ends_with('\n') {
                self.text.push('\n');
            }
            self.text += &attachment.note();
            if original[copied..].starts_with(|c| c != '\n') {
                self.text.push('\n');
            }
        }
        self.text += &original[copied..];
    }

    /// The text without the header that Claude Code puts into its system text. That header has a
    /// hash that changes with each request, which would defeat the cache.
    pub fn without_billing_header(&self) -> String {
        if self.role != Role::System {
            return self.text.clone();
        }
        let Some((before, mut rest)) = self.text.split_once(BILLING_HEADER) else {
            return self.text.clone();
        };
        while let Some((field, after)) = rest.split_once(';')
            && is_header_field(field)
        {
            rest = after;
        }
        [before, rest.trim_start()].concat()
    }
}

/// Whether the text looks like ` key=value`.
fn is_header_field(text: &str) -> bool {
    text.contains('=') && !text.trim_start_matches(' ').contains(char::is_whitespace)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    /// What chat templates call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// This is meant to be a JSON object, but a history may hold anything.
    pub arguments: String,
}

impl ToolCall {
    /// Clients write a call's JSON anew, so this gives it one spacing and one order of members.
    pub fn canonical_arguments(&self) -> String {
        match serde_json::from_str::<Value>(&self.arguments) {
            Ok(mut value) => {
                value.sort_all_objects();
                value.to_string()
            }
            Err(_) => self.arguments.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub parameters: Value,
    /// For a tool that takes one text, the Lark grammar of that text.
    pub input_grammar: Option<String>,
    /// The client asked for its schema to be enforced. Only an upstream needs asking.
    pub is_strict: bool,
    /// A message of the history defines it, so it stays out of the prompt's list of tools. To add
    /// it there would change the prompt's start, and lose the whole cache.
    pub is_deferred: bool,
}

impl Tool {
    /// The one parameter of a tool that takes text. Models know only functions, so such a tool is
    /// shown as one.
    pub const INPUT: &str = "input";

    pub const MAX_NAME_BYTES: usize = 256;

    pub fn function(name: String, description: String, parameters: Value) -> Self {
        Self {
            name,
            description,
            parameters,
            input_grammar: None,
            is_strict: false,
            is_deferred: false,
        }
    }

    pub fn taking_text(name: String, description: String, input_grammar: Option<String>) -> Self {
        let input = match &input_grammar {
            Some(grammar) => json!({
                "type": "string",
                "description": format!("Follows this Lark grammar:\n{grammar}"),
            }),
            None => json!({"type": "string"}),
        };
        let parameters = json!({
            "type": "object",
            "properties": {Self::INPUT: input},
            "required": [Self::INPUT],
        });
        Self {
            input_grammar,
            ..Self::function(name, description, parameters)
        }
    }

    /// A name must not be able to end the markup around it.
    pub fn is_valid_name(name: &str) -> bool {
        let is_allowed = |c: char| c.is_alphanumeric() || "_-.:/ ".contains(c);
        (1..=Self::MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallPolicy {
    pub mode: ToolChoice,
    /// The names that may be called, if not all may. The prompt shows all tools anyway, which keeps
    /// it cached.
    pub only: Option<BTreeSet<String>>,
    pub at_most_one: bool,
}

impl CallPolicy {
    fn allows(&self, tool: &Tool) -> bool {
        if self.mode == ToolChoice::None {
            return false;
        }
        match &self.only {
            Some(names) => names.contains(&tool.name),
            None => true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
}

impl Conversation {
    /// This also turns thinking on or off, unless that is decided already.
    pub fn set_effort(&mut self, effort: &str) {
        if self.thinking.is_none() {
            self.thinking = Some(!matches!(effort, "none" | "minimal"));
        }
        self.effort = Some(effort.to_owned());
    }

    /// The tools that the reply may call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| self.calls.allows(tool))
    }

    /// The size of the messages, their calls, the tools' descriptions and the prefill. Templates
    /// and upstreams may drop reasoning, so it is left out.
    pub fn text_bytes(&self) -> usize {
        let mut bytes = self.prefill.len();
        for message in &self.messages {
            bytes += message.text.len();
            for call in &message.calls {
                bytes += call.arguments.len();
            }
        }
        for tool in self.tools.iter().filter(|tool| !tool.is_deferred) {
            bytes += tool.description.len();
        }
        bytes
    }

    /// The attachments that an upstream might read.
    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.messages
            .iter()
            .flat_map(|message| &message.attachments)
            .filter(|attachment| attachment.is_readable())
    }

    /// The positions of the messages that the user wrote.
    ///
    /// Several harnesses put a tool's images into a user's message after the results, so a message
    /// in that place does not count.
    pub fn input_positions(&self) -> Vec<usize> {
        let mut positions = Vec::new();
        let mut previous_role = Role::System;
        for (position, message) in self.messages.iter().enumerate() {
            if message.role == Role::User && previous_role != Role::Tool {
                positions.push(position);
            }
            if message.role != Role::System {
                previous_role = message.role;
            }
        }
        positions
    }

    /// The message that the user has just sent, if the conversation ends with one.
    pub fn newest_input(&self) -> Option<&Message> {
        let position = self.input_positions().pop()?;
        let (input, later) = self.messages[position..].split_first()?;
        let is_last = later.iter().all(|message| message.role == Role::System);
        is_last.then_some(input)
    }

    /// Whether the reply may open with reasoning, as far as the client has a say in that.
    pub(crate) fn may_think(&self) -> bool {
        let variable = self.template_variables.get("enable_thinking");
        let thinking = variable.and_then(Value::as_bool).or(self.thinking);
        self.prefill.is_empty() && thinking != Some(false)
    }

    /// Whether a grammar governs the answer from its first token.
    pub fn is_forced(&self) -> bool {
        self.calls.mode == ToolChoice::Required || self.answer_schema.is_some()
    }
}
