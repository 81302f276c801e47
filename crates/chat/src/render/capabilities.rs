//! Finds out what a template can do, by rendering small conversations with it.

use std::slice;

use serde_json::Value;

use super::template::Template;
use super::{built_in, variables};
use crate::conversation::Role::{Assistant, System, User};
use crate::conversation::{Message, Role, Tool, ToolCall};
use crate::reply_format::{CallSyntax, ReasoningMarkup};

const PROBE_TOOL: &str = "probe";
const PROBE_DESCRIPTION: &str = "the probe's purpose";
const PROBE_RESULT: &str = "the probe's result";

/// Mistral's templates refuse an id that does not have nine characters.
const PROBE_CALL_ID: &str = "123456789";

/// How much of a tool loop a template can show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolSupport {
    /// It shows tools and results, and writes calls in this syntax.
    Full(CallSyntax),
    /// It shows tools and results, and asks the model for JSON in tags. But it does not write a
    /// message's `tool_calls` that way, so they must be part of the message's content.
    CallsInContent,
    /// It ignores tools, or writes calls in a way that no parser reads. The built-in rendering
    /// takes its place.
    None,
}

impl ToolSupport {
    /// The syntax in which the model is asked to write its calls.
    pub(super) fn syntax(self) -> CallSyntax {
        match self {
            Self::Full(syntax) => syntax,
            Self::CallsInContent | Self::None => CallSyntax::JsonInTags,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Capabilities {
    pub(super) tools: ToolSupport,
    pub(super) reasoning: Option<ReasoningMarkup>,
    /// Whether it shows a system message, and shows it first. A template that moves the message to
    /// the last turn would change the whole prompt each time.
    pub(super) supports_system_role: bool,
    /// Whether it shows a system message in the middle of a conversation.
    pub(super) supports_late_system: bool,
    pub(super) supports_repeated_roles: bool,
}

impl Capabilities {
    pub(super) fn probe(template: &Template, source: &str) -> Self {
        let reasoning = ReasoningMarkup::ALL
            .into_iter()
            .find(|markup| source.contains(markup.open));
        let late_system = [User, System, Assistant, System, User, Assistant, User];
        let repeated_roles = [User, User, Assistant, Assistant, User];
        Self {
            tools: probe_tools(template),
            reasoning,
            supports_system_role: shows_in_order(template, &[System, User, Assistant, User]),
            supports_late_system: shows_in_order(template, &late_system),
            supports_repeated_roles: shows_in_order(template, &repeated_roles),
        }
    }
}

/// A template that refuses the messages gives an empty text.
fn render(template: &Template, messages: &[Message], tools: &[Tool]) -> String {
    // The syntax matters only for arguments that do not parse, and the probe has none.
    let variables = variables::standard(messages, tools, CallSyntax::JsonInTags);
    template
        .render(&Value::Object(variables))
        .unwrap_or_default()
}

/// Whether the template shows every message of a conversation with these roles, in order.
fn shows_in_order(template: &Template, roles: &[Role]) -> bool {
    let messages: Vec<Message> = roles
        .iter()
        .enumerate()
        .map(|(index, &role)| Message::new(role, format!("probe{index}")))
        .collect();
    let text = render(template, &messages, &[]);
    let positions: Option<Vec<usize>> = messages
        .iter()
        .map(|message| text.find(&message.text))
        .collect();
    positions.is_some_and(|positions| positions.is_sorted())
}

fn probe_tools(template: &Template) -> ToolSupport {
    let tool = Tool::taking_text(PROBE_TOOL.into(), PROBE_DESCRIPTION.into(), None);
    let call = ToolCall {
        id: PROBE_CALL_ID.into(),
        name: PROBE_TOOL.into(),
        arguments: r#"{"input": "a"}"#.into(),
    };
    let mut messages = [
        Message::new(User, "go"),
        Message {
            calls: vec![call],
            ..Message::new(Assistant, "")
        },
        Message::tool_result(Some(PROBE_CALL_ID), PROBE_RESULT.into()),
    ];

    let text = render(template, &messages, slice::from_ref(&tool));
    if !text.contains(PROBE_DESCRIPTION) || !text.contains(PROBE_RESULT) {
        return ToolSupport::None;
    }
    for syntax in CallSyntax::ALL {
        if shows_probe_call(&text, syntax) {
            return ToolSupport::Full(syntax);
        }
    }

    if asks_for_json_in_tags(&text) {
        built_in::inline_calls(&mut messages);
        let text = render(template, &messages, slice::from_ref(&tool));
        if shows_probe_call(&text, CallSyntax::JsonInTags) && text.contains(PROBE_RESULT) {
            return ToolSupport::CallsInContent;
        }
    }
    ToolSupport::None
}

/// Whether a prompt has an example such as `<tool_call>{"name": …, "arguments": …}</tool_call>`.
fn asks_for_json_in_tags(text: &str) -> bool {
    let open = CallSyntax::JsonInTags.markup().open;
    text.split(open).skip(1).any(|example| {
        example.trim_start().starts_with(r#"{"name":"#) && example.contains(r#""arguments":"#)
    })
}

fn shows_probe_call(text: &str, syntax: CallSyntax) -> bool {
    let markup = syntax.markup();
    text.contains(&[markup.open, &markup.header(PROBE_TOOL)].concat())
}
