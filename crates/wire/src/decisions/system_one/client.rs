//! Encodes a request to an upstream, and reads its reply.

use reflexd_chat::Usage;
use serde_json::{Map, Value};

use crate::decisions::distribution::Distribution;
use crate::decisions::request::{DecisionRequest, Question, QuestionKind};
use crate::upstream::usage::token_count;

/// An upstream rounds its probabilities, but they must still add up to about one.
const SUM_TOLERANCE: f64 = 0.1;

const NOT_A_DISTRIBUTION: &str = "gave probabilities that make no distribution";

/// Writes a request, with the members of `extra` at its end. It is put together as text, so that
/// the state and the questions stay as the client wrote them.
pub fn request_body(model: &str, request: &DecisionRequest, extra: &Map<String, Value>) -> String {
    let questions: Vec<String> = request
        .questions
        .iter()
        .map(|question| member_text(&question.id, &question.json))
        .collect();

    let mut members = vec![
        member_text("model", &Value::from(model).to_string()),
        member_text("state", &request.state_json),
        member_text("questions", &object_text(&questions)),
    ];
    for (name, value) in extra {
        members.push(member_text(name, &value.to_string()));
    }
    object_text(&members)
}

fn member_text(name: &str, json: &str) -> String {
    format!("{}:{json}", Value::from(name))
}

fn object_text(members: &[String]) -> String {
    format!("{{{}}}", members.join(","))
}

pub fn read_usage(reply: &Value) -> Option<Usage> {
    let usage = &reply["usage"];
    Some(Usage {
        prompt_tokens: token_count(&usage["input_tokens"])?,
        generated_tokens: token_count(&usage["output_tokens"]).unwrap_or(0),
        ..Usage::default()
    })
}

/// Reads an upstream's answer to one question. An error says what the upstream did wrong.
pub fn read_answer(reply: &Value, question: &Question) -> Result<Distribution, &'static str> {
    let Some(answer) = reply["answers"].get(&question.id) else {
        return Err("left the question out");
    };
    let weights = match question.kind {
        QuestionKind::YesOrNo => {
            let yes = answer["noul"].as_f64().ok_or(NOT_A_DISTRIBUTION)?;
            vec![yes, 1.0 - yes]
        }
        QuestionKind::Choice | QuestionKind::Score => read_probabilities(answer, question)?,
    };

    let total: f64 = weights.iter().sum();
    if (total - 1.0).abs() > SUM_TOLERANCE {
        return Err(NOT_A_DISTRIBUTION);
    }
    Distribution::from_weights(weights).ok_or(NOT_A_DISTRIBUTION)
}

/// Returns a probability for each option, in order. An option that the upstream left out has zero.
fn read_probabilities(answer: &Value, question: &Question) -> Result<Vec<f64>, &'static str> {
    let Some(given) = answer["probabilities"].as_object() else {
        return Err("gave no probabilities");
    };

    let is_option = |name: &str| question.options.iter().any(|option| option.name == name);
    let names_only_options = given.keys().all(|name| is_option(name));
    let chose_an_option = answer["choice"].as_str().is_none_or(is_option);
    if !names_only_options || !chose_an_option {
        return Err("answered outside the options");
    }

    question
        .options
        .iter()
        .map(|option| match given.get(&option.name) {
            Some(probability) => probability.as_f64().ok_or(NOT_A_DISTRIBUTION),
            None => Ok(0.0),
        })
        .collect()
}
