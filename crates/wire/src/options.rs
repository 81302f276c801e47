//! The settings that every protocol takes.

use reflexd_chat::{ApiError, Prompt, Query};
use reflexd_step::{Sampling, Token};

use crate::field::Field;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// The sampling settings that mean the same to another model.
const PORTABLE: [&str; 5] = [
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
];

/// Leaves unset what the protocols spell differently.
pub(crate) fn query(
    request: &Field<'_>,
    prompts: Vec<Prompt>,
    defaults: &Sampling,
) -> Result<Query, ApiError> {
    let stated = |name: &str| {
        request
            .get(name)
            .map(|field| (name.to_owned(), field.value.clone()))
    };
    Ok(Query {
        prompts,
        choices: 1,
        max_tokens: None,
        sampling: sampling(request, defaults.clone())?,
        stated_sampling: PORTABLE.into_iter().filter_map(stated).collect(),
        seed: request.optional("seed", seed)?,
        stop: Vec::new(),
        ignore_end: request.flag("ignore_eos")?,
        echo: false,
        warnings: Vec::new(),
    })
}

fn sampling(request: &Field<'_>, defaults: Sampling) -> Result<Sampling, ApiError> {
    let number = |name, range, default| {
        Ok(request
            .optional(name, |field| field.number(range))?
            .unwrap_or(default))
    };
    // Clients of other servers send -1 for "off".
    let top_k = |field: &Field<'_>| Ok(field.integer(-1..=i64::MAX)?.try_into().unwrap_or(0));
    Ok(Sampling {
        temperature: number("temperature", 0.0..=2.0, defaults.temperature)?,
        top_k: request.optional("top_k", top_k)?.unwrap_or(defaults.top_k),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, defaults.frequency_penalty)?,
        repetition_penalty: number(
            "repetition_penalty",
            0.01..=100.0,
            defaults.repetition_penalty,
        )?,
        logit_bias: request
            .optional("logit_bias", logit_bias)?
            .unwrap_or_default(),
        ..defaults
    })
}

fn seed(field: &Field<'_>) -> Result<u64, ApiError> {
    field.value.as_u64().map_or_else(
        || field.integer(i64::MIN..=i64::MAX).map(i64::cast_unsigned),
        Ok,
    )
}

fn logit_bias(field: &Field<'_>) -> Result<Vec<(Token, f32)>, ApiError> {
    let entry = |(key, bias): (&str, Field<'_>)| {
        let token = key
            .parse()
            .map_err(|_| field.error("must have token ids as its keys"))?;
        Ok((Token(token), bias.number(-100.0..=100.0)?))
    };
    field.members()?.map(entry).collect()
}

pub(crate) fn stop_strings(field: &Field<'_>) -> Result<Vec<String>, ApiError> {
    let items: Vec<Field<'_>> = match field.items() {
        Ok(items) => items.take(MAX_STOP_STRINGS + 1).collect(),
        Err(_) if field.value.is_string() => vec![field.clone()],
        Err(_) => return Err(field.error("must be a string or an array of strings")),
    };
    if items.len() > MAX_STOP_STRINGS {
        return Err(field.error(&format!("may hold at most {MAX_STOP_STRINGS} strings")));
    }
    let stop = |item: &Field<'_>| match item.string()? {
        text if text.len() > MAX_STOP_BYTES => {
            Err(item.error(&format!("may have at most {MAX_STOP_BYTES} bytes")))
        }
        text => Ok(text.to_owned()),
    };
    items.iter().map(stop).collect()
}
