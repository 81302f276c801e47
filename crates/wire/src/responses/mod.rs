//! OpenAI's Responses API.

mod input;
mod reply;
mod store;
mod tools;

use reflexd_chat::{ApiError, Conversation, Message, Query, Role};
use serde_json::{Value, json};

use self::reply::ResponseEncoder;
pub(crate) use self::reply::usage_body;
pub(crate) use self::store::history_footprint;
pub use self::store::{NO_SUCH_RESPONSE, NoStore, ResponseStore, StoredResponse};
use crate::field::Field;
use crate::{Context, Encoder, conversation};

pub(crate) fn decode(
    request: &Field<'_>,
    context: &Context<'_>,
) -> Result<(Query, Box<dyn Encoder>), ApiError> {
    // Ignoring these would give a reply that looks right and is not what was asked for.
    if let Some(field) = ["background", "conversation", "prompt"]
        .into_iter()
        .find_map(|name| request.get(name).filter(|field| field.value != false))
    {
        return Err(field.unsupported(
            "send `input` and wait for the reply; `previous_response_id` continues one",
        ));
    }
    let mut items = request
        .optional("previous_response_id", |id| {
            store::history(&*context.store, &context.caller.scope, id)
        })?
        .unwrap_or_default();
    let mut conversation = Conversation::default();
    conversation.messages.extend(
        request
            .optional("instructions", Field::string)?
            .map(|text| Message::new(Role::System, text)),
    );
    items
        .iter()
        .try_for_each(|item| input::add(&Field::root(item), &mut conversation.messages))?;
    if let Some(text) = request.value["input"].as_str() {
        conversation.messages.push(Message::new(Role::User, text));
        items.push(json!({"role": "user", "content": text}));
    } else {
        for item in request.list("input")? {
            input::add(&item, &mut conversation.messages)?;
            items.push(item.value.clone());
        }
    }
    if items.is_empty() {
        return Err(ApiError::invalid(
            "input",
            "`input` must be a string, or hold at least one item.",
        ));
    }

    let tools = tools::read(request, &mut conversation)?;
    let format = request.optional("text", |text| {
        text.optional("format", |format| conversation::answer_schema(format, None))
    })?;
    conversation.answer_schema = format.flatten().flatten();
    conversation::set_effort(
        request
            .get("reasoning")
            .and_then(|reasoning| reasoning.get("effort")),
        &mut conversation,
    )?;
    let mut query = Query {
        warnings: tools.warnings,
        ..conversation::query(request, conversation, context.sampling)?
    };
    query.max_tokens = request.optional("max_output_tokens", |field| field.count(1..=i64::MAX))?;

    let history: Option<Vec<Value>> = request
        .optional("store", Field::boolean)?
        .unwrap_or(true)
        .then_some(items);
    let encoder = ResponseEncoder::new(request, &query, tools.origins, history, context);
    Ok((query, Box::new(encoder)))
}
