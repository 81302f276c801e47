//! The steps of decoding that the three chat protocols share: a conversation is completed, checked
//! and made into a query.

use reflexd_chat::{ApiError, Attachment, Conversation, Prompt, Query, UNSUPPORTED};
use reflexd_step::SamplingParams;
use serde_json::Value;

use crate::field::Field;
use crate::options::base_query;
use crate::tools::check_tools;

const MAX_MESSAGES: usize = 20_000;
const MAX_TOOLS: usize = 2048;

static NO_CONTENT: Value = Value::String(String::new());

/// Where a message stands in its request. A client can mend only its last one, so earlier ones are
/// read more leniently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Earlier,
    Last,
}

impl Place {
    pub(crate) fn content_of<'a>(self, message: &Field<'a>) -> Result<Field<'a>, ApiError> {
        match (self, message.get("content")) {
            (Self::Earlier, None) => Ok(Field::root(&NO_CONTENT)),
            _ => message.require("content"),
        }
    }
}

/// Pairs each message with its place.
pub(crate) fn placed<T>(messages: impl Iterator<Item = T>) -> impl Iterator<Item = (T, Place)> {
    let mut messages = messages.peekable();
    std::iter::from_fn(move || {
        let message = messages.next()?;
        match messages.peek() {
            Some(_) => Some((message, Place::Earlier)),
            None => Some((message, Place::Last)),
        }
    })
}

pub(crate) fn set_effort(
    effort: &Field<'_>,
    conversation: &mut Conversation,
) -> Result<(), ApiError> {
    conversation.set_effort(effort.string()?);
    Ok(())
}

/// Reads the fields that every chat protocol takes, and checks the conversation as a whole.
pub(crate) fn chat_query(
    request: &Field<'_>,
    mut conversation: Conversation,
    defaults: &SamplingParams,
) -> Result<Query, ApiError> {
    let messages_field = if request.get("messages").is_some() {
        "messages"
    } else {
        "input"
    };
    check_count(messages_field, conversation.messages.len(), MAX_MESSAGES)?;
    check_count("tools", conversation.tools.len(), MAX_TOOLS)?;

    if let Some(variables) = request.get("chat_template_kwargs") {
        conversation.template_variables = variables
            .members()?
            .map(|(name, field)| (name.to_owned(), field.value.clone()))
            .collect();
    }
    if request.optional("parallel_tool_calls", Field::boolean)? == Some(false) {
        conversation.calls.at_most_one = true;
    }
    check_tools(&conversation)?;
    refuse_unreadable_input(&conversation)?;
    for message in &mut conversation.messages {
        message.replace_attachments(Attachment::is_readable);
    }

    base_query(request, vec![Prompt::Chat(conversation.into())], defaults)
}

/// A reply that passed over what the user has just attached would be wrong without a sign.
fn refuse_unreadable_input(conversation: &Conversation) -> Result<(), ApiError> {
    if let Some(input) = conversation.newest_input()
        && let Some(attachment) = input.attachments.iter().find(|found| !found.is_readable())
    {
        let field = &attachment.field;
        let opening = attachment.kind.refusal_words();
        let message = format!(
            "{opening}: `{field}` is not supported. An attachment must be text, an image or a PDF, \
             not audio or video. It must come as a URL or base64 data, not as a file's id."
        );
        return Err(ApiError {
            code: Some(UNSUPPORTED),
            ..ApiError::invalid(field, message)
        });
    }
    Ok(())
}

fn check_count(field: &str, count: usize, limit: usize) -> Result<(), ApiError> {
    if count > limit {
        let message = format!("`{field}` comes to {count} items, and the limit is {limit}.");
        return Err(ApiError::invalid(field, message));
    }
    Ok(())
}
