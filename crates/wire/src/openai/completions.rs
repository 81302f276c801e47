//! Decodes the body of `POST /v1/completions`.

use reflexd_chat::{ApiError, Infill, Prompt, Query};
use reflexd_step::SamplingParams;
use serde_json::Value;

use super::logprobs::MAX_TOP_LOGPROBS;
use crate::field::Field;
use crate::options::base_query;

/// This is OpenAI's default for the endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) fn decode(request: &Field<'_>, defaults: &SamplingParams) -> Result<Query, ApiError> {
    let mut prompts = decode_prompts(&request.require("prompt")?)?;
    if let Some(suffix) = request.get("suffix")
        && suffix.value != ""
    {
        prompts = vec![with_suffix(request, &prompts, &suffix)?];
    }
    let mut query = base_query(request, prompts, defaults)?;

    let max_tokens = request.optional("max_tokens", |field| field.count(0..=i64::MAX))?;
    query.max_tokens = Some(max_tokens.unwrap_or(DEFAULT_MAX_TOKENS));
    query.sampling.logprobs =
        request.optional("logprobs", |field| field.count(0..=MAX_TOP_LOGPROBS))?;
    query.echo = request.flag("echo")?;
    Ok(query)
}

fn with_suffix(
    request: &Field<'_>,
    prompts: &[Prompt],
    suffix: &Field<'_>,
) -> Result<Prompt, ApiError> {
    let [Prompt::Text(prefix)] = prompts else {
        return Err(suffix.unsupported("it needs a `prompt` that is one text"));
    };
    if request.flag("echo")? {
        return Err(suffix.unsupported("it cannot be combined with `echo`"));
    }
    Ok(Prompt::Infill(Box::new(Infill {
        prefix: prefix.clone(),
        suffix: suffix.string()?.to_owned(),
        field: "suffix",
        ..Infill::default()
    })))
}

/// An array of strings or of arrays is a batch of prompts. An array of numbers is one prompt.
fn decode_prompts(field: &Field<'_>) -> Result<Vec<Prompt>, ApiError> {
    match field.value.get(0) {
        Some(Value::String(_) | Value::Array(_)) => {
            field.items()?.map(|item| decode_prompt(&item)).collect()
        }
        _ => Ok(vec![decode_prompt(field)?]),
    }
}

fn decode_prompt(field: &Field<'_>) -> Result<Prompt, ApiError> {
    match field.value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => Ok(Prompt::Tokens(field.tokens()?)),
        _ => Err(field.error("must be a string or an array of token ids")),
    }
}
