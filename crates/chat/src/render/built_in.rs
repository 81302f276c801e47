//! Writes tools, calls and results as plain text, for templates that would lose them.

use std::mem::take;

use serde_json::Value;

use super::to_json::to_one_line;
use super::variables::{arguments_value, function_value};
use crate::conversation::{Message, Role, Tool, ToolCall};
use crate::reply_format::CallSyntax;

/// Moves each message's calls to the end of its text.
pub(super) fn inline_calls(messages: &mut [Message]) {
    for message in messages {
        for call in take(&mut message.calls) {
            message.text.truncate(message.text.trim_end().len());
            if !message.text.is_empty() {
                message.text.push('\n');
            }
            message.text.push_str(&format_call(&call));
        }
    }
}

/// Turns each run of tools' results into one message of the user.
pub(super) fn inline_results(messages: &mut Vec<Message>) {
    let mut follows_result = false;
    for message in take(messages) {
        if message.role != Role::Tool {
            messages.push(message);
            follows_result = false;
            continue;
        }
        let text = format!("<tool_response>\n{}\n</tool_response>", message.text);
        if follows_result && let Some(last) = messages.last_mut() {
            last.text.push('\n');
            last.text.push_str(&text);
        } else {
            messages.push(Message::new(Role::User, text));
        }
        follows_result = true;
    }
}

/// Describes the tools in the system message. They go before its text, because a harness has the
/// same tools in every project while its system text differs.
pub(super) fn inline_tools(messages: &mut Vec<Message>, tools: &[Tool]) {
    if tools.is_empty() {
        return;
    }
    let mut text = describe_tools(tools);
    if let Some(first) = messages.first_mut()
        && first.role == Role::System
    {
        if !first.text.is_empty() {
            text.push_str("\n\n");
        }
        first.text.insert_str(0, &text);
    } else {
        messages.insert(0, Message::new(Role::System, text));
    }
}

fn describe_tools(tools: &[Tool]) -> String {
    let mut list = String::new();
    for tool in tools {
        list.push_str(&to_one_line(&function_value(tool)));
        list.push('\n');
    }
    let example = format_call(&ToolCall {
        id: String::new(),
        name: "NAME".into(),
        arguments: r#"{"PARAMETER": "VALUE"}"#.into(),
    });
    format!(
        "You can call these tools:\n<tools>\n{list}</tools>\n\
         To call one, write:\n{example}\n\
         Its result comes back between <tool_response> tags."
    )
}

fn format_call(call: &ToolCall) -> String {
    let arguments = match arguments_value(call, CallSyntax::JsonInTags) {
        Value::String(unparsed) => unparsed,
        object => to_one_line(&object),
    };
    let markup = CallSyntax::JsonInTags.markup();
    let header = markup.header(&call.name);
    [markup.open, &header, &arguments, markup.close].concat()
}
