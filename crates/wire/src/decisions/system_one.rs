//! TypeSafe's `POST /v1/systemone`, as a server and as a client.

use std::collections::HashMap;
use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind, OVERFLOW, Segment, Usage};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{Alternative, Answer, Distribution, Inquiry, Kind, Question, Verdict};
use super::{MAX_OPTIONS, MAX_QUESTIONS, NO_IMAGES, as_text, counted};
use crate::Wishes;
use crate::field::{Field, MISSING, without_bom};
use crate::routing::with_route;
use crate::spelling::refuse_misplaced;
use crate::upstream::token_count;

pub const REQUEST_ID_HEADER: &str = "x-typesafe-request-id";

/// The model that TypeSafe's clients ask for.
pub const DEFAULT_MODEL: &str = "jev-latest";

pub(super) const MAX_LEVELS: usize = 10;

/// An upstream rounds its probabilities, but they must still add up to about one.
const SUM_TOLERANCE: f64 = 0.1;

pub(super) fn decode(request: &Field<'_>, body: &[u8]) -> Result<Inquiry, ApiError> {
    if let Some(assets) = request
        .get("assets")
        .filter(|assets| *assets.value != json!({}))
    {
        return Err(assets.unsupported(NO_IMAGES));
    }
    let (state, questions) = (
        content(&request.require("state")?)?,
        request.require("questions")?,
    );
    // Parsing would round a number of many digits, so an upstream gets the client's own text.
    let whole = verbatim_members(std::str::from_utf8(without_bom(body)).unwrap_or_default());
    let texts = verbatim_members(whole.get("questions").copied().unwrap_or_default());
    let verbatim = |texts: &HashMap<String, &str>, name: &str, value: &Value| {
        texts
            .get(name)
            .map_or_else(|| value.to_string(), |text| (*text).to_owned())
    };
    let question =
        |(id, field): (&str, Field<'_>)| question(id, &field, verbatim(&texts, id, field.value));
    let questions = counted(&questions, questions.members()?, MAX_QUESTIONS, "questions")?
        .into_iter()
        .map(question);
    Ok(Inquiry {
        state: state.into(),
        state_json: verbatim(&whole, "state", &request.value["state"]).into(),
        questions: questions.collect::<Result<_, _>>()?,
        wishes: Wishes::decode(request)?,
    })
}

fn verbatim_members(object: &str) -> HashMap<String, &str> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(object).unwrap_or_default();
    members
        .into_iter()
        .map(|(name, value)| (name, value.get()))
        .collect()
}

fn content(field: &Field<'_>) -> Result<String, ApiError> {
    match field.value {
        Value::String(_) | Value::Object(_) | Value::Array(_) => Ok(as_text(field.value)),
        _ => Err(field.error("must be a string, an object or an array")),
    }
}

pub(super) fn question(
    id: &str,
    field: &Field<'_>,
    json: String,
) -> Result<Arc<Question>, ApiError> {
    let kind = field.require("type")?;
    let kind = match kind.string()? {
        "noul" => Kind::YesOrNo,
        "choice" => Kind::Choice,
        "score" => Kind::Score,
        "box" => return Err(kind.unsupported(NO_IMAGES)),
        _ => return Err(kind.error("must be noul, choice or score")),
    };
    refuse_misplaced(field)?;
    let (instructions, options) = (
        field.optional("instructions", content)?,
        options(kind, field)?,
    );
    let has_criteria = ["true", "false"]
        .into_iter()
        .any(|name| !field.value["criteria"][name].is_null());
    if kind == Kind::YesOrNo && instructions.is_none() && !has_criteria {
        return Err(field.error("needs `instructions` or `criteria`"));
    }
    Ok(Arc::new(Question {
        id: id.to_owned(),
        kind,
        instructions: instructions.unwrap_or_default(),
        options,
        json,
    }))
}

fn options(kind: Kind, question: &Field<'_>) -> Result<Vec<Alternative>, ApiError> {
    let option = |name: String, description: Option<Field<'_>>| {
        Ok(Alternative {
            name,
            description: description
                .as_ref()
                .map(content)
                .transpose()?
                .unwrap_or_default(),
        })
    };
    match kind {
        Kind::YesOrNo => {
            if let Some(criteria) = question.get("criteria")
                && let Some((_, unknown)) = criteria
                    .members()?
                    .find(|(name, _)| !matches!(*name, "true" | "false"))
            {
                return Err(unknown.error("is unknown; a noul's criteria are `true` and `false`"));
            }
            let side =
                |key| question.optional("criteria", |criteria| Ok(criteria.object()?.get(key)));
            Ok(vec![
                option("yes".into(), side("true")?.flatten())?,
                option("no".into(), side("false")?.flatten())?,
            ])
        }
        Kind::Choice => {
            let criteria = question.require("criteria")?;
            let names = counted(&criteria, criteria.members()?, MAX_OPTIONS, "options")?;
            names
                .into_iter()
                .map(|(name, _)| option(name.to_owned(), criteria.get(name)))
                .collect()
        }
        Kind::Score => {
            let criteria = question.require("criteria")?;
            let levels = counted(&criteria, criteria.items()?, MAX_LEVELS, "levels")?;
            levels
                .into_iter()
                .enumerate()
                .map(|(level, field)| option(level.to_string(), Some(field)))
                .collect()
        }
    }
}

pub(super) fn encode(asked: &Value, questions: &[Arc<Question>], verdict: &Verdict) -> Value {
    let answer = |(
        question,
        Answer {
            distribution,
            route,
        },
    ): (&Arc<Question>, &Answer)| {
        let names = || question.options.iter().map(|option| option.name.as_str());
        let probabilities: Value = names()
            .zip(distribution.probabilities().iter().copied())
            .collect();
        let levels = asked[&question.id]["criteria"]
            .as_array()
            .into_iter()
            .flatten()
            .cloned();
        let body = match question.kind {
            Kind::YesOrNo => json!({"type": "noul", "noul": distribution.probabilities()[0]}),
            Kind::Choice => json!({
                "type": "choice", "choice": question.options[distribution.mode()].name,
                "confidence": distribution.choice_confidence(), "probabilities": probabilities,
            }),
            Kind::Score => json!({
                "type": "score", "score": distribution.mean(), "confidence": distribution.score_confidence(),
                "legend": names().zip(levels).collect::<Value>(), "probabilities": probabilities,
            }),
        };
        (question.id.clone(), with_route(body, route))
    };
    json!({
        "model": verdict.model,
        "answers": questions.iter().zip(&verdict.answers).map(answer).collect::<Map<_, _>>(),
        "usage": {"input_tokens": verdict.usage.prompt_tokens, "output_tokens": verdict.usage.generated_tokens},
    })
}

/// A body that breaks the schema has a status of its own. One that only asks too much has a code, and keeps its 400.
pub(super) fn with_schema_status(error: ApiError) -> ApiError {
    if error.kind == ErrorKind::Invalid && error.code.is_none() {
        ApiError {
            kind: ErrorKind::BreaksSchema,
            ..error
        }
    } else {
        error
    }
}

pub(super) fn error_body(error: &ApiError) -> Value {
    if error.kind == ErrorKind::BreaksSchema {
        let path = error.field.iter().map(|segment| match segment {
            Segment::Member(name) => json!(name),
            Segment::Item(index) => json!(index),
        });
        let kind = match &error.field[..] {
            [] => "json_invalid",
            _ if error.message.ends_with(&format!("` {MISSING}.")) => "missing",
            _ => "value_error",
        };
        let location: Value = std::iter::once(json!("body")).chain(path).collect();
        return json!({"detail": [{"loc": location, "msg": error.message, "type": kind}]});
    }
    let kind = match crate::http_status(error.kind) {
        _ if error.code == Some(OVERFLOW) => "max_tokens_exceeded",
        ..500 => "api_usage_error",
        _ => "server_error",
    };
    json!({"detail": {"error_type": kind, "message": error.message}})
}

/// An entry of the model list. `date` is like `2026-01-31`.
pub fn model_body(name: &str, description: &str, date: &str) -> Value {
    json!({"name": name, "description": description, "release_date": date})
}

/// A request to an upstream. `extra` may add members.
pub fn request_body(model: &str, inquiry: &Inquiry, extra: &Map<String, Value>) -> String {
    let member = |name: &str, json: &str| format!("{}:{json}", Value::from(name));
    let questions: Vec<String> = inquiry
        .questions
        .iter()
        .map(|question| member(&question.id, &question.json))
        .collect();
    let mut members = vec![
        member("model", &Value::from(model).to_string()),
        member("state", &inquiry.state_json),
        member("questions", &format!("{{{}}}", questions.join(","))),
    ];
    members.extend(
        extra
            .iter()
            .map(|(name, value)| member(name, &value.to_string())),
    );
    format!("{{{}}}", members.join(","))
}

pub fn read_usage(reply: &Value) -> Option<Usage> {
    let usage = &reply["usage"];
    let (prompt_tokens, generated) = (
        token_count(&usage["input_tokens"])?,
        token_count(&usage["output_tokens"]),
    );
    Some(Usage {
        prompt_tokens,
        generated_tokens: generated.unwrap_or(0),
        ..Usage::default()
    })
}

/// An upstream's answer to one question, or what is wrong with it.
pub fn read_answer(reply: &Value, question: &Question) -> Result<Distribution, &'static str> {
    let answer = reply["answers"]
        .get(&question.id)
        .ok_or("left the question out")?;
    let is_option = |name: &str| question.options.iter().any(|option| option.name == name);
    let weights = if question.kind == Kind::YesOrNo {
        answer["noul"].as_f64().map(|yes| vec![yes, 1.0 - yes])
    } else {
        let given = answer["probabilities"]
            .as_object()
            .ok_or("gave no probabilities")?;
        if !given
            .keys()
            .map(String::as_str)
            .chain(answer["choice"].as_str())
            .all(is_option)
        {
            return Err("answered outside the options");
        }
        question
            .options
            .iter()
            .map(|option| given.get(&option.name).map_or(Some(0.0), Value::as_f64))
            .collect()
    };
    let weights =
        weights.filter(|weights| (weights.iter().sum::<f64>() - 1.0).abs() <= SUM_TOLERANCE);
    weights
        .and_then(Distribution::from_weights)
        .ok_or("gave probabilities that make no distribution")
}
