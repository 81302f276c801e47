//! Decodes a client's request.

use std::collections::HashMap;
use std::sync::Arc;

use reflexd_chat::ApiError;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::body::without_bom;
use crate::decisions::limits::{
    MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, NO_IMAGES, collect_bounded,
};
use crate::decisions::request::{DecisionRequest, Question, QuestionKind, QuestionOption};
use crate::field::Field;
use crate::routing::RoutingOptions;
use crate::typos::refuse_misplaced;

/// The members of a JSON object as the client wrote them. An upstream gets these, because parsing
/// would round a number of many digits.
struct RawMembers<'a>(HashMap<String, &'a RawValue>);

impl<'a> RawMembers<'a> {
    fn parse(object: &'a str) -> Self {
        Self(serde_json::from_str(object).unwrap_or_default())
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|raw| raw.get())
    }

    /// Returns a member's text, or writes its `parsed` value anew if there is none.
    fn text(&self, name: &str, parsed: &Value) -> String {
        match self.get(name) {
            Some(text) => text.to_owned(),
            None => parsed.to_string(),
        }
    }
}

/// `body` is the text that `request` was parsed from.
pub(crate) fn decode(request: &Field<'_>, body: &[u8]) -> Result<DecisionRequest, ApiError> {
    if let Some(assets) = request.get("assets")
        && *assets.value != json!({})
    {
        return Err(assets.unsupported(NO_IMAGES));
    }
    let state = decode_content(&request.require("state")?)?;
    let map = request.require("questions")?;

    let text = std::str::from_utf8(without_bom(body)).unwrap_or_default();
    let raw_request = RawMembers::parse(text);
    let raw_questions = RawMembers::parse(raw_request.get("questions").unwrap_or_default());

    let mut questions = Vec::new();
    for (id, field) in collect_bounded(&map, map.members()?, MAX_QUESTIONS, "questions")? {
        let json = raw_questions.text(id, field.value);
        questions.push(Arc::new(decode_question(id, &field, json)?));
    }

    Ok(DecisionRequest {
        state: state.into(),
        state_json: raw_request.text("state", &request.value["state"]).into(),
        questions,
        routing: RoutingOptions::decode(request)?,
    })
}

/// The judge reads a string as it is, and an object or an array as JSON.
fn decode_content(field: &Field<'_>) -> Result<String, ApiError> {
    match field.value {
        Value::String(text) => Ok(text.clone()),
        Value::Object(_) | Value::Array(_) => Ok(field.value.to_string()),
        _ => Err(field.error("must be a string, an object or an array")),
    }
}

/// `json` is the question's text for an upstream.
pub(crate) fn decode_question(
    id: &str,
    question: &Field<'_>,
    json: String,
) -> Result<Question, ApiError> {
    let kind = question.require("type")?;
    let kind = match kind.string()? {
        "noul" => QuestionKind::YesOrNo,
        "choice" => QuestionKind::Choice,
        "score" => QuestionKind::Score,
        "box" => return Err(kind.unsupported(NO_IMAGES)),
        _ => return Err(kind.error("must be noul, choice or score")),
    };
    refuse_misplaced(question)?;

    let instructions = question.optional("instructions", decode_content)?;
    let options = match kind {
        QuestionKind::YesOrNo => decode_yes_and_no(question)?,
        QuestionKind::Choice => decode_choices(&question.require("criteria")?)?,
        QuestionKind::Score => decode_levels(&question.require("criteria")?)?,
    };

    let criteria = &question.value["criteria"];
    let lacks_criteria = criteria["true"].is_null() && criteria["false"].is_null();
    if kind == QuestionKind::YesOrNo && instructions.is_none() && lacks_criteria {
        return Err(question.error("needs `instructions` or `criteria`"));
    }
    Ok(Question {
        id: id.to_owned(),
        kind,
        instructions: instructions.unwrap_or_default(),
        options,
        json,
    })
}

fn decode_yes_and_no(question: &Field<'_>) -> Result<Vec<QuestionOption>, ApiError> {
    if let Some(criteria) = question.get("criteria") {
        for (name, field) in criteria.members()? {
            if !matches!(name, "true" | "false") {
                return Err(field.error("is unknown; a noul's criteria are `true` and `false`"));
            }
        }
    }
    let criterion = |name| question.get("criteria")?.get(name);
    let yes = decode_option("yes", criterion("true"))?;
    let no = decode_option("no", criterion("false"))?;
    Ok(vec![yes, no])
}

fn decode_choices(criteria: &Field<'_>) -> Result<Vec<QuestionOption>, ApiError> {
    let choices = collect_bounded(criteria, criteria.members()?, MAX_OPTIONS, "options")?;
    choices
        .into_iter()
        .map(|(name, _)| decode_option(name, criteria.get(name)))
        .collect()
}

fn decode_levels(criteria: &Field<'_>) -> Result<Vec<QuestionOption>, ApiError> {
    let levels = collect_bounded(criteria, criteria.items()?, MAX_LEVELS, "levels")?;
    levels
        .into_iter()
        .enumerate()
        .map(|(level, description)| decode_option(&level.to_string(), Some(description)))
        .collect()
}

fn decode_option(name: &str, description: Option<Field<'_>>) -> Result<QuestionOption, ApiError> {
    let description = match description {
        Some(field) => decode_content(&field)?,
        None => String::new(),
    };
    Ok(QuestionOption {
        name: name.to_owned(),
        description,
    })
}
