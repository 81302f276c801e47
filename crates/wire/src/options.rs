//! Decodes the settings that every protocol takes: sampling, the seed and stop strings.

use reflexd_chat::{ApiError, Prompt, Query};
use reflexd_step::{SamplingParams, Token};
use serde_json::{Map, Value};

use crate::field::Field;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// The sampling settings that mean the same to another model, and so can go to an upstream.
const PORTABLE_SETTINGS: [&str; 5] = [
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
];

/// Makes a query of the shared settings. The caller fills in those that its protocol spells in its
/// own way.
pub(crate) fn base_query(
    request: &Field<'_>,
    prompts: Vec<Prompt>,
    defaults: &SamplingParams,
) -> Result<Query, ApiError> {
    Ok(Query {
        prompts,
        choices: 1,
        max_tokens: None,
        sampling: decode_sampling(request, defaults.clone())?,
        stated_sampling: portable_settings(request),
        seed: request.optional("seed", decode_seed)?,
        stop: Vec::new(),
        ignore_eos: request.flag("ignore_eos")?,
        echo: false,
        returns_token_ids: false,
        is_recorded: false,
        warnings: Vec::new(),
    })
}

fn portable_settings(request: &Field<'_>) -> Map<String, Value> {
    let mut settings = Map::new();
    for name in PORTABLE_SETTINGS {
        if let Some(field) = request.get(name) {
            settings.insert(name.to_owned(), field.value.clone());
        }
    }
    settings
}

fn decode_sampling(
    request: &Field<'_>,
    defaults: SamplingParams,
) -> Result<SamplingParams, ApiError> {
    let number = |name, range, default| match request.get(name) {
        Some(field) => field.number(range),
        None => Ok(default),
    };
    let temperature = if defaults.temperature == 0.0 && expects_sampling(request) {
        SamplingParams::default().temperature
    } else {
        defaults.temperature
    };
    Ok(SamplingParams {
        temperature: number("temperature", 0.0..=2.0, temperature)?,
        top_k: request
            .optional("top_k", decode_top_k)?
            .unwrap_or(defaults.top_k),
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
            .optional("logit_bias", decode_logit_bias)?
            .unwrap_or_default(),
        ..defaults
    })
}

/// Whether the request has a setting that would do nothing if the model's default made it greedy.
fn expects_sampling(request: &Field<'_>) -> bool {
    let number = |name: &str| request.value[name].as_f64();
    number("n").is_some_and(|choices| choices > 1.0)
        || number("top_p").is_some_and(|top_p| top_p < 1.0)
        || number("top_k").is_some_and(|top_k| top_k > 0.0)
        || number("min_p").is_some_and(|min_p| min_p > 0.0)
}

/// Zero turns the filter off. So does -1, which clients of other servers send for that.
fn decode_top_k(field: &Field<'_>) -> Result<usize, ApiError> {
    let top_k = field.integer(-1..=i64::MAX)?;
    Ok(top_k.try_into().unwrap_or(0))
}

fn decode_seed(field: &Field<'_>) -> Result<u64, ApiError> {
    if let Some(seed) = field.value.as_u64() {
        return Ok(seed);
    }
    Ok(field.integer(i64::MIN..=i64::MAX)?.cast_unsigned())
}

fn decode_logit_bias(field: &Field<'_>) -> Result<Vec<(Token, f32)>, ApiError> {
    let mut biases = Vec::new();
    for (key, bias) in field.members()? {
        let Ok(id) = key.parse() else {
            return Err(field.error("must have token ids as its keys"));
        };
        biases.push((Token(id), bias.number(-100.0..=100.0)?));
    }
    Ok(biases)
}

/// Reads the member `name`, which is absent, one string or an array of strings.
pub(crate) fn decode_stop_strings(
    request: &Field<'_>,
    name: &str,
) -> Result<Vec<String>, ApiError> {
    let Some(field) = request.get(name) else {
        return Ok(Vec::new());
    };
    match field.value {
        Value::String(_) => Ok(vec![decode_stop_string(&field)?]),
        Value::Array(items) if items.len() > MAX_STOP_STRINGS => {
            Err(field.error(&format!("may hold at most {MAX_STOP_STRINGS} strings")))
        }
        Value::Array(_) => field
            .items()?
            .map(|item| decode_stop_string(&item))
            .collect(),
        _ => Err(field.error("must be a string or an array of strings")),
    }
}

fn decode_stop_string(field: &Field<'_>) -> Result<String, ApiError> {
    let text = field.string()?;
    if text.len() > MAX_STOP_BYTES {
        return Err(field.error(&format!("may have at most {MAX_STOP_BYTES} bytes")));
    }
    Ok(text.to_owned())
}
