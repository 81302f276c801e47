//! OpenAI's Responses API, as a server.

pub(crate) mod history;
mod input;
mod output;
pub(crate) mod reply;
mod tools;

use reflexd_chat::{ApiError, Conversation, Message, Query, Role};
use serde_json::{Value, json};

use self::reply::ResponseEncoder;
use crate::codec::{DecodeContext, ReplyEncoder};
use crate::conversation::{chat_query, set_effort};
use crate::field::Field;
pub use crate::response_store::{NO_SUCH_RESPONSE, NoStore, ResponseStore, StoredResponse};
use crate::schema::decode_answer_format;

pub(crate) fn decode(
    request: &Field<'_>,
    context: &DecodeContext<'_>,
) -> Result<(Query, Box<dyn ReplyEncoder>), ApiError> {
    refuse_unsupported(request)?;

    let mut conversation = Conversation::default();
    let items = read_input(request, context, &mut conversation.messages)?;

    let tools = tools::decode_tools(request)?;
    conversation.tools = tools.functions;
    if let Some(choice) = request.get("tool_choice") {
        tools::read_tool_choice(&choice, &mut conversation)?;
    }

    if let Some(text) = request.get("text")
        && let Some(format) = text.object()?.get("format")
    {
        conversation.answer_schema = decode_answer_format(&format, None)?;
    }
    if let Some(reasoning) = request.get("reasoning")
        && let Some(effort) = reasoning.get("effort")
    {
        set_effort(&effort, &mut conversation)?;
    }

    let mut query = chat_query(request, conversation, context.sampling)?;
    query.warnings = tools.warnings;
    query.max_tokens = request.optional("max_output_tokens", |field| field.count(1..=i64::MAX))?;

    let is_stored = request.optional("store", Field::boolean)?.unwrap_or(true);
    let history = is_stored.then_some(items);
    let encoder = ResponseEncoder::new(request, &query, tools.client_tools, history, context);
    Ok((query, Box::new(encoder)))
}

/// To ignore these fields would give a reply that looks right and is not what was asked for.
fn refuse_unsupported(request: &Field<'_>) -> Result<(), ApiError> {
    for name in ["background", "conversation", "prompt"] {
        if let Some(field) = request.get(name)
            && field.value != false
        {
            return Err(field.unsupported(
                "send `input` and wait for the reply; `previous_response_id` continues one",
            ));
        }
    }
    Ok(())
}

/// Adds the instructions, the previous response's history and the new input to `messages`.
///
/// Returns the items that a later response would inherit, which leave out the instructions.
fn read_input(
    request: &Field<'_>,
    context: &DecodeContext<'_>,
    messages: &mut Vec<Message>,
) -> Result<Vec<Value>, ApiError> {
    let mut items = history::load(request, context)?;
    if let Some(instructions) = request.optional("instructions", Field::string)? {
        messages.push(Message::new(Role::System, instructions));
    }
    for item in &items {
        input::add_item(&Field::root(item), messages)?;
    }

    if let Some(text) = request.value["input"].as_str() {
        messages.push(Message::new(Role::User, text));
        items.push(json!({"role": "user", "content": text}));
    } else {
        for item in request.list("input")? {
            input::add_item(&item, messages)?;
            items.push(item.value.clone());
        }
    }

    if items.is_empty() {
        let message = "`input` must be a string, or hold at least one item.";
        return Err(ApiError::invalid("input", message));
    }
    Ok(items)
}
