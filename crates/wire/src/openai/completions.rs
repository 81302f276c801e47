//! `POST /v1/completions`.

use reflexd_chat::{ApiError, Prompt, Query, ScoredToken};
use reflexd_step::Sampling;
use serde::Serialize;
use serde_json::{Map, Value};

use super::MAX_TOP_LOGPROBS;
use super::reply::{EachToken, label};
use crate::field::Field;
use crate::options;

/// OpenAI's default for this endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) fn decode(request: &Field<'_>, defaults: &Sampling) -> Result<Query, ApiError> {
    let mut query = options::query(request, prompts(&request.require("prompt")?)?, defaults)?;
    if let Some(suffix) = request.get("suffix").filter(|suffix| suffix.value != "") {
        return Err(suffix.unsupported("this server only continues a prompt"));
    }
    query.max_tokens = request
        .optional("max_tokens", |field| field.count(0..=i64::MAX))?
        .or(Some(DEFAULT_MAX_TOKENS));
    query.sampling.logprobs =
        request.optional("logprobs", |field| field.count(0..=MAX_TOP_LOGPROBS))?;
    query.echo = request.flag("echo")?;
    Ok(query)
}

fn prompts(field: &Field<'_>) -> Result<Vec<Prompt>, ApiError> {
    match field.value.get(0) {
        Some(Value::String(_) | Value::Array(_)) => {
            field.items()?.map(|item| prompt(&item)).collect()
        }
        _ => Ok(vec![prompt(field)?]),
    }
}

fn prompt(field: &Field<'_>) -> Result<Prompt, ApiError> {
    if let Ok(text) = field.string() {
        return Ok(Prompt::Text(text.to_owned()));
    }
    let ids = field
        .items()
        .map_err(|_| field.error("must be a string or an array of token ids"))?;
    ids.map(|id| id.token())
        .collect::<Result<_, _>>()
        .map(Prompt::Tokens)
}

#[derive(Serialize)]
pub(super) struct Logprobs<'a> {
    tokens: EachToken<'a>,
    token_logprobs: EachToken<'a>,
    top_logprobs: EachToken<'a>,
    text_offset: EachToken<'a>,
}

impl<'a> Logprobs<'a> {
    pub(super) fn new(tokens: &'a [ScoredToken]) -> Self {
        Self {
            tokens: EachToken(tokens, |token| label(&token.text).into()),
            token_logprobs: EachToken(tokens, |token| {
                token.score.as_ref().map(|score| score.logprob).into()
            }),
            top_logprobs: EachToken(tokens, likeliest),
            text_offset: EachToken(tokens, |token| token.offset.into()),
        }
    }
}

/// The picked token is listed even when it is not among the likeliest.
fn likeliest(token: &ScoredToken) -> Value {
    let Some(score) = &token.score else {
        return Value::Null;
    };
    let mut top = Map::new();
    for (text, logprob) in score
        .top
        .iter()
        .map(|(text, logprob)| (text, *logprob))
        .chain([(&token.text, score.logprob)])
    {
        top.entry(label(text)).or_insert(logprob.into());
    }
    top.into()
}
