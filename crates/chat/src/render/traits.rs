//! What a template can do, found by rendering small conversations with it.

use serde_json::Value;

use super::{Template, standard_variables};
use crate::Role::{Assistant, System, User};
use crate::dialect::{CallSyntax, ReasoningMarkup};
use crate::{Call, Message, Role, Tool};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Traits {
    /// `None` if it ignores tools, or writes calls in a way that no parser here reads.
    pub(super) calls: Option<CallSyntax>,
    pub(super) reasoning: Option<ReasoningMarkup>,
    pub(super) takes_system: bool,
    pub(super) takes_late_system: bool,
    pub(super) takes_repeated_roles: bool,
}

impl Traits {
    pub(super) fn probe(template: &Template, source: &str) -> Self {
        let render = |messages: &[Message], tools: &[Tool]| {
            let variables = Value::Object(
                standard_variables(messages, tools, None)
                    .into_iter()
                    .collect(),
            );
            template.render(&variables).unwrap_or_default()
        };
        let shows_in_order = |roles: &[Role]| {
            let messages: Vec<Message> = roles
                .iter()
                .enumerate()
                .map(|(n, &role)| Message::new(role, format!("probe{n}")))
                .collect();
            let text = render(&messages, &[]);
            let places: Option<Vec<usize>> = messages
                .iter()
                .map(|message| text.find(&message.text))
                .collect();
            places.is_some_and(|places| places.is_sorted())
        };

        let tool = Tool::taking_text("probe".into(), "the probe's purpose".into(), None);
        let call = Call {
            id: "123456789".into(),
            name: tool.name.clone(),
            arguments: r#"{"input": "a"}"#.into(),
        };
        let result = Message::tool_result(Some(&call.id), "the probe's result".into());
        let turns = [
            Message::new(User, "go"),
            Message {
                calls: vec![call],
                ..Message::new(Assistant, "")
            },
            result,
        ];
        let text = render(&turns, std::slice::from_ref(&tool));
        let shows_all = text.contains(&tool.description) && text.contains(&turns[2].text);
        let is_used = |syntax: &CallSyntax| {
            text.contains(&[syntax.markup().open, &syntax.markup().header(&tool.name)].concat())
        };
        Self {
            calls: CallSyntax::ALL
                .into_iter()
                .find(is_used)
                .filter(|_| shows_all),
            reasoning: ReasoningMarkup::ALL
                .into_iter()
                .find(|markup| source.contains(markup.open)),
            // One that moves it to the last turn would change the whole prompt each time.
            takes_system: shows_in_order(&[System, User, Assistant, User]),
            takes_late_system: shows_in_order(&[
                User, System, Assistant, System, User, Assistant, User,
            ]),
            takes_repeated_roles: shows_in_order(&[User, User, Assistant, Assistant, User]),
        }
    }
}
