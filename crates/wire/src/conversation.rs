//! The parts of a conversation that the protocols spell alike.

use reflexd_chat::{ApiError, CallMode, Conversation, Prompt, Query, Tool};
use reflexd_step::Sampling;
use serde_json::{Value, json};

use crate::field::Field;
use crate::options;

const MAX_MESSAGES: usize = 20_000;
const MAX_TOOLS: usize = 2048;

/// Of one schema, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 512 << 10;

/// A string member that is empty when absent.
pub(crate) fn string_or_empty(field: &Field<'_>, name: &str) -> Result<String, ApiError> {
    Ok(field
        .optional(name, Field::string)?
        .unwrap_or_default()
        .to_owned())
}

/// A tool's name, after `prefix`.
pub(crate) fn tool_name(tool: &Field<'_>, prefix: &str) -> Result<String, ApiError> {
    let field = tool.require("name")?;
    let name = [prefix, field.string()?].concat();
    if Tool::is_valid_name(&name) {
        Ok(name)
    } else {
        Err(field.error("must be 1 to 256 letters, digits, spaces or any of _-.:/"))
    }
}

fn bounded_schema(schema: &Field<'_>) -> Result<Value, ApiError> {
    if schema.object()?.value.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(schema.error(&format!("is over {} KiB", MAX_SCHEMA_BYTES >> 10)));
    }
    Ok(schema.value.clone())
}

/// `schema` names the member that holds the parameters.
pub(crate) fn function(field: &Field<'_>, prefix: &str, schema: &str) -> Result<Tool, ApiError> {
    let parameters = field.optional(schema, bounded_schema)?;
    Ok(Tool {
        name: tool_name(field, prefix)?,
        description: string_or_empty(field, "description")?,
        parameters: parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
        input_grammar: None,
        is_strict: field.value["strict"] == true,
    })
}

pub(crate) fn skipped_tool(kind: &str) -> String {
    format!(
        "skipping a tool of type {:?}, which this server cannot run",
        kind.chars().take(64).collect::<String>()
    )
}

pub(crate) fn call_mode(field: &Field<'_>) -> Result<CallMode, ApiError> {
    match field.string()? {
        "auto" => Ok(CallMode::Auto),
        "none" => Ok(CallMode::None),
        "required" | "any" => Ok(CallMode::Required),
        _ => Err(field.error("must be auto, none or required")),
    }
}

pub(crate) fn require_call_of(name: String, conversation: &mut Conversation) {
    let calls = &mut conversation.calls;
    (calls.mode, calls.only, calls.at_most_one) = (CallMode::Required, Some([name].into()), true);
}

/// `holder` has the `schema` of a format whose type is `json_schema`.
pub(crate) fn answer_schema(
    format: &Field<'_>,
    holder: Option<&str>,
) -> Result<Option<Value>, ApiError> {
    let kind = format.require("type")?;
    match kind.string()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "object"}))),
        "json_schema" => {
            let holder = holder.map_or(Ok(format.clone()), |name| format.require(name))?;
            bounded_schema(&holder.require("schema")?).map(Some)
        }
        _ => Err(kind.error("must be text, json_object or json_schema")),
    }
}

pub(crate) fn set_effort(
    effort: Option<Field<'_>>,
    conversation: &mut Conversation,
) -> Result<(), ApiError> {
    if let Some(effort) = effort {
        conversation.thinking = conversation
            .thinking
            .or(Some(!matches!(effort.string()?, "none" | "minimal")));
        conversation.effort = Some(effort.string()?.to_owned());
    }
    Ok(())
}

/// Reads the fields that every protocol takes, and checks that the tools and the choice among them fit together.
pub(crate) fn query(
    request: &Field<'_>,
    mut conversation: Conversation,
    defaults: &Sampling,
) -> Result<Query, ApiError> {
    let history = if request.get("messages").is_some() {
        "messages"
    } else {
        "input"
    };
    for (field, count, most) in [
        (history, conversation.messages.len(), MAX_MESSAGES),
        ("tools", conversation.tools.len(), MAX_TOOLS),
    ] {
        if count > most {
            return Err(ApiError::invalid(
                field,
                format!("`{field}` comes to {count} items, and the limit is {most}."),
            ));
        }
    }
    if let Some(variables) = request.get("chat_template_kwargs") {
        conversation.template_variables = variables
            .members()?
            .map(|(name, field)| (name.to_owned(), field.value.clone()))
            .collect();
    }
    conversation.calls.at_most_one |=
        request.optional("parallel_tool_calls", Field::boolean)? == Some(false);

    let mut names: Vec<&String> = conversation.tools.iter().map(|tool| &tool.name).collect();
    names.sort_unstable();
    if let Some([name, _]) = names.array_windows().find(|[a, b]| a == b) {
        return Err(ApiError::invalid(
            "tools",
            format!("`tools` has two tools named {name:?}."),
        ));
    }
    let only = conversation.calls.only.as_ref();
    if let Some(name) = only
        .into_iter()
        .flatten()
        .find(|name| names.binary_search(name).is_err())
    {
        return Err(ApiError::invalid(
            "tool_choice",
            format!("`tool_choice` names {name:?}, which is not among `tools`."),
        ));
    }
    if conversation.calls.mode == CallMode::Required
        && only.map_or(names.len(), |only| only.len()) == 0
    {
        return Err(ApiError::invalid(
            "tool_choice",
            "`tool_choice` requires a call, but there is no tool to call.",
        ));
    }
    options::query(request, vec![Prompt::Chat(conversation.into())], defaults)
}
