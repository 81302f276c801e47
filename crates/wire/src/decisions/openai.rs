//! OpenAI's `POST /v1/decisions`, as a server.
//!
//! Each question is restated in System One's terms, since an upstream may need it in that form.

use std::collections::HashSet;
use std::sync::Arc;

use reflexd_chat::ApiError;
use serde_json::{Map, Value, json};

use super::distribution::Distribution;
use super::limits::{MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, NO_IMAGES, collect_bounded};
use super::request::{DecisionReply, DecisionRequest, Question, QuestionKind};
use super::system_one;
use crate::extension::route_body;
use crate::field::Field;
use crate::responses::reply::usage_body;
use crate::routing::RoutingOptions;
use crate::typos::refuse_misplaced;

pub(super) fn decode(request: &Field<'_>) -> Result<DecisionRequest, ApiError> {
    let input = request.require("input")?;
    let state_json: Arc<str> = input_as_json(&input)?.into();
    let state = match input.value {
        Value::String(text) => Arc::from(text.as_str()),
        _ => Arc::clone(&state_json),
    };

    let list = request.require("questions")?;
    let fields = collect_bounded(&list, list.items()?, MAX_QUESTIONS, "questions")?;
    let mut questions = Vec::new();
    for (id, field) in question_ids(&fields)?.iter().zip(&fields) {
        questions.push(Arc::new(decode_question(id, field)?));
    }

    Ok(DecisionRequest {
        state,
        state_json,
        questions,
        routing: RoutingOptions::decode(request)?,
    })
}

fn input_as_json(input: &Field<'_>) -> Result<String, ApiError> {
    if input.value.is_string() {
        return Ok(input.value.to_string());
    }
    let Ok(items) = input.items() else {
        return Err(input.error("must be a string or an array of items"));
    };
    let state: Value = items
        .map(|item| decode_input_item(&item))
        .collect::<Result<_, _>>()?;
    Ok(state.to_string())
}

fn decode_input_item(item: &Field<'_>) -> Result<Value, ApiError> {
    match item.optional("type", Field::string)?.unwrap_or("message") {
        "message" => {
            let role = item.require("role")?.string()?;
            let content = decode_content(&item.require("content")?)?;
            Ok(json!({"role": role, "content": content}))
        }
        "function_call" => decode_call(item, "arguments"),
        "custom_tool_call" => decode_call(item, "input"),
        "function_call_output" | "custom_tool_call_output" => {
            let call_id = item.require("call_id")?.string()?;
            let output = decode_content(&item.require("output")?)?;
            Ok(json!({"call_id": call_id, "output": output}))
        }
        _ => Err(item.unsupported("the input may hold messages, and calls and their outputs")),
    }
}

fn decode_call(item: &Field<'_>, input_member: &str) -> Result<Value, ApiError> {
    let input = item.require(input_member)?.string()?;
    let call_id = item.require("call_id")?.string()?;
    let tool = item.require("name")?.string()?;
    Ok(json!({"call_id": call_id, "tool": tool, "input": input}))
}

/// Decodes a string, or parts of text and JSON. A lone part is returned without an array around it.
fn decode_content(field: &Field<'_>) -> Result<Value, ApiError> {
    if field.value.is_string() {
        return Ok(field.value.clone());
    }
    let Ok(parts) = field.items() else {
        return Err(field.error("must be a string or an array of parts"));
    };
    let mut parts: Vec<Value> = parts
        .map(|part| decode_part(&part))
        .collect::<Result<_, _>>()?;
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    Ok(parts.into())
}

fn decode_part(part: &Field<'_>) -> Result<Value, ApiError> {
    match part.require("type")?.string()? {
        "input_text" | "output_text" => Ok(part.require("text")?.string()?.into()),
        "refusal" => Ok(part.require("refusal")?.string()?.into()),
        "input_json" => {
            let data = part.require("data")?;
            match data.value {
                Value::Object(_) | Value::Array(_) => Ok(data.value.clone()),
                _ => Err(data.error("must be an object or an array")),
            }
        }
        _ => Err(part.unsupported(NO_IMAGES)),
    }
}

/// A question's name is optional and need not be unique. So the names serve as ids only if each
/// question has its own, and otherwise the questions are numbered.
fn question_ids(questions: &[Field<'_>]) -> Result<Vec<String>, ApiError> {
    let names: Vec<String> = questions
        .iter()
        .map(|question| question.string_or_empty("name"))
        .collect::<Result<_, _>>()?;
    let distinct: HashSet<&String> = names.iter().filter(|name| !name.is_empty()).collect();
    if distinct.len() == names.len() {
        return Ok(names);
    }
    Ok((0..names.len()).map(|index| format!("q{index}")).collect())
}

fn decode_question(id: &str, field: &Field<'_>) -> Result<Question, ApiError> {
    refuse_misplaced(field)?;
    let kind = field.require("type")?;
    let instructions = decode_content(&field.require("instructions")?)?;

    let restated = match kind.string()? {
        "predicate" => json!({"type": "noul", "instructions": instructions}),
        "choice" => {
            let criteria = decode_choices(field)?;
            json!({"type": "choice", "instructions": instructions, "criteria": criteria})
        }
        "score" => {
            let criteria = decode_levels(field)?;
            json!({"type": "score", "instructions": instructions, "criteria": criteria})
        }
        _ => return Err(kind.error("must be predicate, choice or score")),
    };
    system_one::request::decode_question(id, &Field::root(&restated), restated.to_string())
}

/// Returns each choice's description under its name.
fn decode_choices(question: &Field<'_>) -> Result<Map<String, Value>, ApiError> {
    let list = question.require("choices")?;
    let choices = collect_bounded(&list, list.items()?, MAX_OPTIONS, "choices")?;
    // `true` and `"true"` are different choices, so beside a boolean the strings keep their quotes.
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
        let description = choice.optional("description", Field::string)?;
        if criteria.contains_key(&name) {
            return Err(value.error("repeats an earlier choice"));
        }
        criteria.insert(name, description.into());
    }
    Ok(criteria)
}

fn decode_levels(question: &Field<'_>) -> Result<Vec<String>, ApiError> {
    let list = question.require("levels")?;
    let mut criteria = Vec::new();
    for level in collect_bounded(&list, list.items()?, MAX_LEVELS, "levels")? {
        let label = level.require("label")?.string()?;
        let criterion = match level.optional("description", Field::string)? {
            Some(description) => format!("{label}: {description}"),
            None => label.to_owned(),
        };
        criteria.push(criterion);
    }
    Ok(criteria)
}

/// `asked` is the request's member `questions`, whose names, values and labels the reply repeats.
pub(super) fn encode(asked: &Value, questions: &[Arc<Question>], reply: &DecisionReply) -> Value {
    let mut answers = Vec::new();
    for (index, (question, answer)) in questions.iter().zip(&reply.answers).enumerate() {
        let asked = &asked[index];
        let distribution = &answer.distribution;
        let mut body = match question.kind {
            QuestionKind::YesOrNo => {
                json!({"type": "predicate", "probability": distribution.probabilities()[0]})
            }
            QuestionKind::Choice => choice_body(&asked["choices"], distribution),
            QuestionKind::Score => score_body(&asked["levels"], distribution),
        };
        body["name"] = asked["name"].clone();
        body["reflexd"] = route_body(&answer.route);
        answers.push(body);
    }
    json!({"model": reply.model, "answers": answers, "usage": usage_body(reply.usage)})
}

fn choice_body(choices: &Value, distribution: &Distribution) -> Value {
    let mut probabilities = Vec::new();
    for (option, probability) in distribution.probabilities().iter().enumerate() {
        probabilities.push(json!({"value": choices[option]["value"], "probability": probability}));
    }
    json!({
        "type": "choice",
        "choice": choices[distribution.mode()]["value"],
        "confidence": distribution.choice_confidence(),
        "probabilities": probabilities,
    })
}

fn score_body(levels: &Value, distribution: &Distribution) -> Value {
    let mut probabilities = Vec::new();
    for (level, probability) in distribution.probabilities().iter().enumerate() {
        let label = &levels[level]["label"];
        probabilities.push(json!({"value": level, "label": label, "probability": probability}));
    }
    json!({
        "type": "score",
        "score": distribution.mean(),
        "confidence": distribution.score_confidence(),
        "probabilities": probabilities,
    })
}
