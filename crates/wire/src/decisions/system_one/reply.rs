//! Encodes the answers for a client.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::decisions::distribution::Distribution;
use crate::decisions::request::{DecisionReply, Question, QuestionKind};
use crate::extension::route_body;

/// `asked` is the request's member `questions`, whose levels the reply repeats.
pub(crate) fn encode(asked: &Value, questions: &[Arc<Question>], reply: &DecisionReply) -> Value {
    let mut answers = Map::new();
    for (question, answer) in questions.iter().zip(&reply.answers) {
        let mut body = answer_body(&asked[&question.id], question, &answer.distribution);
        body["reflexd"] = route_body(&answer.route);
        answers.insert(question.id.clone(), body);
    }
    json!({
        "model": reply.model,
        "answers": answers,
        "usage": {
            "input_tokens": reply.usage.prompt_tokens,
            "output_tokens": reply.usage.generated_tokens,
        },
    })
}

fn answer_body(asked: &Value, question: &Question, distribution: &Distribution) -> Value {
    let probabilities = distribution.probabilities();
    match question.kind {
        QuestionKind::YesOrNo => json!({"type": "noul", "noul": probabilities[0]}),
        QuestionKind::Choice => json!({
            "type": "choice",
            "choice": question.options[distribution.mode()].name,
            "confidence": distribution.choice_confidence(),
            "probabilities": by_option_name(question, probabilities),
        }),
        QuestionKind::Score => {
            let levels = asked["criteria"].as_array().map_or(&[][..], Vec::as_slice);
            json!({
                "type": "score",
                "score": distribution.mean(),
                "confidence": distribution.score_confidence(),
                "legend": by_option_name(question, levels),
                "probabilities": by_option_name(question, probabilities),
            })
        }
    }
}

/// Makes an object of values that are in the order of the question's options.
fn by_option_name<T: Clone + Into<Value>>(question: &Question, values: &[T]) -> Value {
    let names = question.options.iter().map(|option| option.name.as_str());
    names.zip(values.iter().cloned()).collect()
}
