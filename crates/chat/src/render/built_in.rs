//! Tools, calls and results as plain text, for templates that would lose them.

use std::fmt::Write;

use serde_json::{Value, json};

use super::repairs::append_paragraph;
use super::to_json::on_one_line;
use crate::dialect::CallSyntax;
use crate::{Call, Message, Role, Tool};

pub(super) fn spell_out_tools(messages: &mut Vec<Message>, tools: &[Tool]) {
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        for call in std::mem::take(&mut message.calls) {
            message.text.truncate(message.text.trim_end().len());
            message.text.extend([
                if message.text.is_empty() { "" } else { "\n" },
                &spell_call(&call),
            ]);
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(
                Role::User,
                format!("<tool_response>\n{}\n</tool_response>", message.text),
            );
        }
        match messages.last_mut().filter(|_| is_result && follows_result) {
            Some(last) => last.text.extend(["\n", &message.text]),
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    if tools.is_empty() {
        return;
    }
    // Tools come first, since a harness has the same ones in every project and its system text differs.
    let mut text = introduce(tools);
    match messages
        .first_mut()
        .filter(|first| first.role == Role::System)
    {
        Some(system) => {
            append_paragraph(&mut text, &system.text);
            system.text = text;
        }
        None => messages.insert(0, Message::new(Role::System, text)),
    }
}

fn introduce(tools: &[Tool]) -> String {
    let mut text = "You can call these tools:\n<tools>\n".to_owned();
    for Tool {
        name,
        description,
        parameters,
        ..
    } in tools
    {
        writeln!(
            text,
            "{}",
            on_one_line(
                &json!({"name": name, "description": description, "parameters": parameters})
            )
        )
        .ok();
    }
    let example = Call {
        id: String::new(),
        name: "NAME".into(),
        arguments: r#"{"PARAMETER": "VALUE"}"#.into(),
    };
    format!(
        "{text}</tools>\nTo call one, write:\n{}\nIts result comes back between <tool_response> tags.",
        spell_call(&example)
    )
}

fn spell_call(call: &Call) -> String {
    let arguments = match super::arguments(call, None) {
        Value::String(broken) => broken,
        object => on_one_line(&object),
    };
    let markup = CallSyntax::JsonInTags.markup();
    [
        markup.open,
        &markup.header(&call.name),
        &arguments,
        markup.close,
    ]
    .concat()
}
