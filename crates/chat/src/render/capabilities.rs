//! Finds out what a template can do, by rendering small conversations with it.

use std::slice;

use serde_json::Value;

use super::template::Template;
use super::variables;
use crate::conversation::Role::{Assistant, System, User};
use crate::conversation::{Call, Message, Role, Tool};
use crate::reply_format::{CallSyntax, ReasoningMarkup};

const PROBE_TOOL: &str = "probe";
const PROBE_DESCRIPTION: &str = "the probe's purpose";
const PROBE_RESULT: &str = "the probe's result";

/// Mistral's templates refuse an id that does not have nine characters.
const PROBE_CALL_ID: &str = "123456789";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Capabilities {
    /// It is `None` if the template ignores tools, or writes calls in a way that no parser reads.
    pub(super) calls: Option<CallSyntax>,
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
            calls: probe_calls(template),
            reasoning,
            supports_system_role: shows_in_order(template, &[System, User, Assistant, User]),
            supports_late_system: shows_in_order(template, &late_system),
            supports_repeated_roles: shows_in_order(template, &repeated_roles),
        }
    }
}

/// A template that refuses the messages gives an empty text.
fn render(template: &Template, messages: &[Message], tools: &[Tool]) -> String {
    let variables = Value::Object(variables::standard(messages, tools, None));
    template.render(&variables).unwrap_or_default()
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

fn probe_calls(template: &Template) -> Option<CallSyntax> {
    let tool = Tool::taking_text(PROBE_TOOL.into(), PROBE_DESCRIPTION.into(), None);
    let call = Call {
        id: PROBE_CALL_ID.into(),
        name: PROBE_TOOL.into(),
        arguments: r#"{"input": "a"}"#.into(),
    };
    let messages = [
        Message::new(User, "go"),
        Message {
            calls: vec![call],
            ..Message::new(Assistant, "")
        },
        Message::tool_result(Some(PROBE_CALL_ID), PROBE_RESULT.into()),
    ];

    let text = render(template, &messages, slice::from_ref(&tool));
    if !text.contains(PROBE_DESCRIPTION) || !text.contains(PROBE_RESULT) {
        return None;
    }
    CallSyntax::ALL
        .into_iter()
        .find(|&syntax| shows_probe_call(&text, syntax))
}

fn shows_probe_call(text: &str, syntax: CallSyntax) -> bool {
    let markup = syntax.markup();
    text.contains(&[markup.open, &markup.header(PROBE_TOOL)].concat())
}
