//! The last step of decoding, which the three chat protocols share: a conversation is completed,
//! checked and made into a query.

use reflexd_chat::{ApiError, Conversation, Prompt, Query};
use reflexd_step::SamplingParams;

use crate::field::Field;
use crate::options::base_query;
use crate::tools::check_tools;

const MAX_MESSAGES: usize = 20_000;
const MAX_TOOLS: usize = 2048;

/// Sets the reasoning effort, which also turns thinking on or off unless that is decided already.
pub(crate) fn set_effort(
    effort: &Field<'_>,
    conversation: &mut Conversation,
) -> Result<(), ApiError> {
    let effort = effort.string()?;
    if conversation.thinking.is_none() {
        conversation.thinking = Some(!matches!(effort, "none" | "minimal"));
    }
    conversation.effort = Some(effort.to_owned());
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

    base_query(request, vec![Prompt::Chat(conversation.into())], defaults)
}

fn check_count(field: &str, count: usize, limit: usize) -> Result<(), ApiError> {
    if count > limit {
        let message = format!("`{field}` comes to {count} items, and the limit is {limit}.");
        return Err(ApiError::invalid(field, message));
    }
    Ok(())
}
