//! Fits what harnesses send to what a template takes. Each repair looks only backwards, so it never changes a prefix.

use super::built_in;
use super::traits::Traits;
use crate::dialect::CallSyntax;
use crate::{Conversation, Message, Role};

pub(super) fn fit(conversation: &Conversation, traits: &Traits) -> Vec<Message> {
    let mut messages = conversation.messages.clone();
    for message in messages
        .iter_mut()
        .filter(|message| message.role == Role::System)
    {
        message.text = message.without_billing_header();
    }
    merge_neighbours(&mut messages, |index, role| {
        index == 0 && role == Role::System
    });
    sort_results(&mut messages);
    if !traits.takes_late_system {
        demote_late_system(&mut messages);
    }
    match traits.calls {
        None => built_in::spell_out_tools(&mut messages, &conversation.tools),
        Some(CallSyntax::Llama3) => messages = one_call_a_turn(messages),
        Some(CallSyntax::Gemma4) => messages.iter_mut().for_each(think_aloud_before_calls),
        Some(CallSyntax::JsonInTags | CallSyntax::Xml) => {}
    }
    if !traits.takes_system
        && let Some(first) = messages
            .first_mut()
            .filter(|first| first.role == Role::System)
    {
        first.role = Role::User;
    }
    if !traits.takes_repeated_roles {
        merge_neighbours(&mut messages, |_, role| role != Role::Tool);
    }
    messages
}

pub(super) fn append_paragraph(text: &mut String, more: &str) {
    text.extend([
        if text.is_empty() || more.is_empty() {
            ""
        } else {
            "\n\n"
        },
        more,
    ]);
}

/// Adds each message to the one before if they have one role, and `should` holds for that one's index and role.
fn merge_neighbours(messages: &mut Vec<Message>, should: impl Fn(usize, Role) -> bool) {
    for message in std::mem::take(messages) {
        let index = messages.len().wrapping_sub(1);
        match messages
            .last_mut()
            .filter(|last| last.role == message.role && should(index, last.role))
        {
            Some(last) => {
                append_paragraph(&mut last.text, &message.text);
                append_paragraph(&mut last.reasoning, &message.reasoning);
                last.calls.extend(message.calls);
            }
            None => messages.push(message),
        }
    }
}

/// Most templates show no ids, so only their order pairs results with calls.
fn sort_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [caller, results @ ..] = turn else {
            continue;
        };
        results.sort_by_cached_key(|result| {
            caller
                .calls
                .iter()
                .position(|call| Some(&call.id) == result.answers.as_ref())
        });
    }
}

/// After a tool's result it joins that, since a new user turn makes many templates drop the reasoning before it.
fn demote_late_system(messages: &mut Vec<Message>) {
    for message in std::mem::take(messages) {
        match messages.last_mut() {
            Some(last) if message.role == Role::System && last.role == Role::Tool => {
                append_paragraph(&mut last.text, &message.text)
            }
            Some(_) if message.role == Role::System => messages.push(Message {
                role: Role::User,
                ..message
            }),
            _ => messages.push(message),
        }
    }
}

/// Llama 3's template refuses a turn with several calls. Their results still follow, in order.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let split = |mut message: Message| {
        let others = message.calls.split_off(message.calls.len().min(1));
        std::iter::once(message).chain(others.into_iter().map(|call| Message {
            calls: vec![call],
            ..Message::new(Role::Assistant, "")
        }))
    };
    messages.into_iter().flat_map(split).collect()
}

/// Gemma 4's template would put the text after the calls' results, end the turn there, and open no new one.
fn think_aloud_before_calls(message: &mut Message) {
    if !message.calls.is_empty() {
        append_paragraph(&mut message.reasoning, &std::mem::take(&mut message.text));
    }
}
