//! OpenAI's `POST /v1/decisions`. Each question is put in System One's terms, which is how an upstream may need it.

use std::collections::HashSet;
use std::sync::Arc;

use reflexd_chat::ApiError;
use serde_json::{Map, Value, json};

use super::{Answer, Inquiry, Kind, MAX_OPTIONS, MAX_QUESTIONS, NO_IMAGES, Question, Verdict};
use super::{counted, system_one};
use crate::Wishes;
use crate::conversation::string_or_empty;
use crate::field::Field;
use crate::routing::with_route;
use crate::spelling::refuse_misplaced;

pub(super) fn decode(request: &Field<'_>) -> Result<Inquiry, ApiError> {
    let input = request.require("input")?;
    let state = match input.items() {
        Ok(items) => &items
            .map(|item| input_item(&item))
            .collect::<Result<Value, _>>()?,
        Err(_) if input.value.is_string() => input.value,
        Err(_) => return Err(input.error("must be a string or an array of items")),
    };
    let state_json: Arc<str> = state.to_string().into();
    let field = request.require("questions")?;
    let fields = counted(&field, field.items()?, MAX_QUESTIONS, "questions")?;
    let names = fields
        .iter()
        .map(|field| string_or_empty(field, "name"))
        .collect::<Result<Vec<_>, _>>()?;
    // A name is optional and need not be unique, as an id must.
    let are_ids = names
        .iter()
        .filter(|name| !name.is_empty())
        .collect::<HashSet<_>>()
        .len()
        == names.len();
    let question = |(index, field): (usize, _)| {
        question(
            &if are_ids {
                names[index].clone()
            } else {
                format!("q{index}")
            },
            field,
        )
    };
    Ok(Inquiry {
        state: state
            .as_str()
            .map_or_else(|| Arc::clone(&state_json), Arc::from),
        state_json,
        questions: fields
            .iter()
            .enumerate()
            .map(question)
            .collect::<Result<_, _>>()?,
        wishes: Wishes::decode(request)?,
    })
}

fn input_item(item: &Field<'_>) -> Result<Value, ApiError> {
    let string = |name| item.require(name)?.string();
    Ok(
        match item.optional("type", Field::string)?.unwrap_or("message") {
            "message" => {
                json!({"role": string("role")?, "content": content(&item.require("content")?)?})
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let input = string(if kind == "function_call" {
                    "arguments"
                } else {
                    "input"
                })?;
                json!({"call_id": string("call_id")?, "tool": string("name")?, "input": input})
            }
            "function_call_output" | "custom_tool_call_output" => {
                json!({"call_id": string("call_id")?, "output": content(&item.require("output")?)?})
            }
            _ => {
                return Err(
                    item.unsupported("the input may hold messages, and calls and their outputs")
                );
            }
        },
    )
}

/// A string, or parts of text and JSON. A lone part stands for itself.
fn content(field: &Field<'_>) -> Result<Value, ApiError> {
    if field.value.is_string() {
        return Ok(field.value.clone());
    }
    let part = |part: Field<'_>| match part.require("type")?.string()? {
        "input_text" | "output_text" => Ok(part.require("text")?.string()?.into()),
        "refusal" => Ok(part.require("refusal")?.string()?.into()),
        "input_json" => match part.require("data")? {
            data if data.value.is_object() || data.value.is_array() => Ok(data.value.clone()),
            data => Err(data.error("must be an object or an array")),
        },
        _ => Err(part.unsupported(NO_IMAGES)),
    };
    let parts = field
        .items()
        .map_err(|_| field.error("must be a string or an array of parts"))?;
    let mut parts: Vec<Value> = parts.map(part).collect::<Result<_, _>>()?;
    Ok(if parts.len() == 1 {
        parts.remove(0)
    } else {
        parts.into()
    })
}

fn question(id: &str, field: &Field<'_>) -> Result<Arc<Question>, ApiError> {
    refuse_misplaced(field)?;
    let (kind, instructions) = (
        field.require("type")?,
        content(&field.require("instructions")?)?,
    );
    let question = match kind.string()? {
        "predicate" => json!({"type": "noul", "instructions": instructions}),
        "choice" => {
            json!({"type": "choice", "instructions": instructions, "criteria": choices(field)?})
        }
        "score" => {
            json!({"type": "score", "instructions": instructions, "criteria": levels(field)?})
        }
        _ => return Err(kind.error("must be predicate, choice or score")),
    };
    system_one::question(id, &Field::root(&question), question.to_string())
}

fn choices(question: &Field<'_>) -> Result<Map<String, Value>, ApiError> {
    let list = question.require("choices")?;
    let choices = counted(&list, list.items()?, MAX_OPTIONS, "choices")?;
    // `true` and `"true"` are two choices, which quotes then tell apart.
    let has_booleans = choices
        .iter()
        .any(|choice| choice.value["value"].is_boolean());
    let mut criteria = Map::new();
    for choice in choices {
        let value = choice.require("value")?;
        let name = match value.value {
            Value::String(name) if !has_booleans => name.clone(),
            Value::String(_) | Value::Bool(_) => value.value.to_string(),
            _ => return Err(value.error("must be a string, true or false")),
        };
        if criteria
            .insert(name, choice.optional("description", Field::string)?.into())
            .is_some()
        {
            return Err(value.error("repeats an earlier choice"));
        }
    }
    Ok(criteria)
}

fn levels(question: &Field<'_>) -> Result<Vec<String>, ApiError> {
    let list = question.require("levels")?;
    let level = |level: &Field<'_>| {
        let label = level.require("label")?.string()?;
        Ok(level
            .optional("description", Field::string)?
            .map_or(label.to_owned(), |more| format!("{label}: {more}")))
    };
    counted(&list, list.items()?, system_one::MAX_LEVELS, "levels")?
        .iter()
        .map(level)
        .collect()
}

pub(super) fn encode(asked: &Value, questions: &[Arc<Question>], verdict: &Verdict) -> Value {
    let answer = |(
        index,
        (
            question,
            Answer {
                distribution,
                route,
            },
        ),
    ): (usize, (&Arc<Question>, &Answer))| {
        let (asked, each) = (
            &asked[index],
            distribution.probabilities().iter().enumerate(),
        );
        let value = |option: usize| &asked["choices"][option]["value"];
        let mut body = match question.kind {
            Kind::YesOrNo => {
                json!({"type": "predicate", "probability": distribution.probabilities()[0]})
            }
            Kind::Choice => json!({
                "type": "choice", "choice": value(distribution.mode()), "confidence": distribution.choice_confidence(),
                "probabilities": each.map(|(option, p)| json!({"value": value(option), "probability": p})).collect::<Value>(),
            }),
            Kind::Score => {
                let level = |(level, p): (usize, _)| json!({"value": level, "label": asked["levels"][level]["label"], "probability": p});
                json!({
                    "type": "score", "score": distribution.mean(), "confidence": distribution.score_confidence(),
                    "probabilities": each.map(level).collect::<Value>(),
                })
            }
        };
        body["name"] = asked["name"].clone();
        with_route(body, route)
    };
    json!({
        "model": verdict.model,
        "answers": questions.iter().zip(&verdict.answers).enumerate().map(answer).collect::<Value>(),
        "usage": crate::responses::usage_body(verdict.usage),
    })
}
