//! The lines of TRL's conversational datasets: prompt and completion, and preference.
//!
//! Each line has one reply as its target. A line with a whole run would also train on the replies
//! in its history that must not be learned.

use reflexd_chat::{Conversation, LOCAL, Message, Reason, Role};
use serde_json::{Value, json};

use crate::reader::{RunSummary, StepSummary};
use crate::record::{Ending, Output, Record};
use crate::transcript::{message_body, parsed};

pub(super) fn sft_line(
    run: &RunSummary,
    step: &StepSummary,
    record: &Record,
    reply: &Output,
) -> Option<Value> {
    let mut line = prompt_line(run, step, record, reply)?;
    line["completion"] = json!([message_body(&reply.message)]);
    Some(line)
}

pub(super) fn dpo_line(
    run: &RunSummary,
    step: &StepSummary,
    record: &Record,
    reply: &Output,
) -> Option<Value> {
    let draft = &record.outputs.drafts.first()?.message;
    let reason = step.reason.as_deref()?;
    // In shadow, a draft that would have been kept is replaced too.
    let was_rejected = step.tier.as_deref() != Some(LOCAL) && reason != Reason::Shadow.name();
    if !was_rejected || action(draft) == action(&reply.message) {
        return None;
    }

    let mut line = prompt_line(run, step, record, reply)?;
    line["chosen"] = json!([message_body(&reply.message)]);
    line["rejected"] = json!([message_body(draft)]);
    line["reason"] = reason.into();
    Some(line)
}

/// What a reply says and does, without its reasoning and its calls' ids.
fn action(message: &Message) -> (&str, Vec<(&str, Value)>) {
    let calls = message.calls.iter();
    let calls = calls.map(|call| (&*call.name, parsed(&call.arguments)));
    (message.text.trim(), calls.collect())
}

/// Returns `None` if the reply is no example to follow.
fn prompt_line(
    run: &RunSummary,
    step: &StepSummary,
    record: &Record,
    reply: &Output,
) -> Option<Value> {
    let conversation = record.conversation.as_ref()?;
    // An upstream has seen the attachments, and the model that is trained would not.
    let has_seen_more =
        step.tier.as_deref() != Some(LOCAL) && conversation.attachments().next().is_some();
    if has_seen_more || conversation.messages.is_empty() || !is_sound(reply) {
        return None;
    }

    let mut variables = conversation.template_variables.clone();
    if let Some(thinking) = conversation.thinking {
        variables
            .entry("enable_thinking")
            .or_insert(thinking.into());
    }
    let prompt: Value = with_one_system_message(&conversation.messages)
        .iter()
        .map(message_body)
        .collect();
    Some(json!({
        "run": run.run,
        "tier": step.tier,
        "prompt": prompt,
        "tools": tools(conversation).to_string(),
        "chat_template_kwargs": variables,
    }))
}

/// Many templates refuse a system message that is not the first. The server fits a history to those
/// in the same way.
fn with_one_system_message(messages: &[Message]) -> Vec<Message> {
    let mut fitted: Vec<Message> = Vec::new();
    for message in messages {
        if message.role != Role::System {
            fitted.push(message.clone());
            continue;
        }
        let text = message.without_billing_header();
        match fitted.last_mut() {
            None => fitted.push(Message::new(Role::System, text)),
            Some(last) if matches!(last.role, Role::System | Role::Tool) => {
                if !last.text.is_empty() && !text.is_empty() {
                    last.text += "\n\n";
                }
                last.text += &text;
            }
            Some(_) => fitted.push(Message::new(Role::User, text)),
        }
    }
    fitted
}

fn is_sound(reply: &Output) -> bool {
    let (text, calls) = action(&reply.message);
    let is_empty = text.is_empty() && calls.is_empty();
    let has_valid_calls = calls.iter().all(|(_, arguments)| arguments.is_object());
    reply.ending == Ending::Complete && !is_empty && has_valid_calls
}

/// A line has these as a JSON text, which TRL parses. No column's type could hold all schemas.
fn tools(conversation: &Conversation) -> Value {
    let listed = conversation.tools.iter().filter(|tool| !tool.is_deferred);
    let bodies = listed.map(|tool| {
        let function = json!({
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        });
        json!({"type": "function", "function": function})
    });
    bodies.collect()
}

/// `datasets` takes its columns' types from the start of a file, and keeps objects as they are only
/// if their members differ there. Otherwise it fails at the first later call, or turns a date in an
/// argument into a timestamp. So the first line's objects get a member that templates ignore.
pub(super) fn mark_as_free_form(line: &mut Value) {
    let Value::Object(columns) = line else {
        return;
    };
    for column in columns.values_mut() {
        let marked = match column {
            Value::Array(messages) => messages.first_mut(),
            other => Some(other),
        };
        if let Some(Value::Object(members)) = marked {
            members.insert("free_form".to_owned(), true.into());
        }
    }
}
