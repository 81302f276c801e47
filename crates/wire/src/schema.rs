//! Decodes the JSON schemas of tools' parameters and of structured answers.

use reflexd_chat::ApiError;
use serde_json::{Value, json};

use crate::field::Field;

/// The limit is for one schema, written as compact JSON.
const MAX_SCHEMA_BYTES: usize = 512 << 10;

pub(crate) fn decode_schema(schema: &Field<'_>) -> Result<Value, ApiError> {
    if schema.object()?.value.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(schema.error(&format!("is over {} KiB", MAX_SCHEMA_BYTES >> 10)));
    }
    Ok(schema.value.clone())
}

/// Returns the schema that a format holds the answer to, or `None` for plain text.
///
/// Chat completions put the member `schema` inside another, which `wrapper` names.
pub(crate) fn decode_answer_format(
    format: &Field<'_>,
    wrapper: Option<&str>,
) -> Result<Option<Value>, ApiError> {
    let kind = format.require("type")?;
    match kind.string()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "object"}))),
        "json_schema" => {
            let schema = match wrapper {
                Some(wrapper) => format.require(wrapper)?.require("schema")?,
                None => format.require("schema")?,
            };
            Ok(Some(decode_schema(&schema)?))
        }
        _ => Err(kind.error("must be text, json_object or json_schema")),
    }
}
