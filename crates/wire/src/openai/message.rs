//! Encodes the assistant's message of a chat completion, with its calls and signatures.

use reflexd_chat::Choice;
use reflexd_chat::passback::{Passback, PassbackItem};
use serde_json::{Value, json};

use crate::passback::{chat_details, extra_content_of};

pub(super) fn message_body(choice: &Choice) -> Value {
    let mut message = json!({"role": "assistant", "content": choice.text, "refusal": null});
    if !choice.refusal.is_empty() {
        message["refusal"] = choice.refusal.as_str().into();
    }
    let has_other_content = !choice.calls.is_empty() || !choice.refusal.is_empty();
    if choice.text.is_empty() && has_other_content {
        message["content"] = Value::Null;
    }
    if !choice.reasoning.is_empty() {
        message["reasoning_content"] = choice.reasoning.as_str().into();
    }
    let details = chat_details(&choice.passback);
    if !details.is_empty() {
        message["reasoning_details"] = details.into();
    }
    if let Some(content) = extra_content_of(&choice.passback, None) {
        message["extra_content"] = content.clone();
    }
    if !choice.calls.is_empty() {
        message["tool_calls"] = choice
            .calls
            .iter()
            .enumerate()
            .map(|(position, call)| {
                let extra_content = extra_content_of(&choice.passback, Some(position));
                call_body(&call.id, &call.name, &call.arguments, extra_content)
            })
            .collect();
    }
    message
}

pub(super) fn call_body(
    id: &str,
    name: &str,
    arguments: &str,
    extra_content: Option<&Value>,
) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    let mut call = json!({"id": id, "type": "function", "function": function});
    if let Some(content) = extra_content {
        call["extra_content"] = content.clone();
    }
    call
}

/// The deltas that stream a passback. The signature of a call that has yet to start is left out,
/// and is sent with that call. `detail_count` counts the `reasoning_details` of the whole stream.
pub(super) fn passback_deltas(
    passback: &Passback,
    started_calls: usize,
    detail_count: &mut usize,
) -> Vec<Value> {
    let mut deltas = Vec::new();
    let mut details = chat_details(passback);
    for detail in details.iter_mut().filter_map(Value::as_object_mut) {
        // OpenAI's clients merge the items of a streamed list by their index.
        detail.entry("index").or_insert(json!(detail_count));
        *detail_count += 1;
    }
    if !details.is_empty() {
        deltas.push(json!({"reasoning_details": details}));
    }

    for item in &passback.items {
        let PassbackItem::ExtraContent { call, content } = item else {
            continue;
        };
        match *call {
            None => deltas.push(json!({"extra_content": content})),
            Some(index) if index < started_calls => {
                let function = json!({"arguments": ""});
                let call = json!({"index": index, "function": function, "extra_content": content});
                deltas.push(json!({"tool_calls": [call]}));
            }
            Some(_) => {}
        }
    }
    deltas
}
