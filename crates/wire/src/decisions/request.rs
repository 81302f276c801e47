//! A request for decisions and its answers, whichever protocol they travel in.

use std::sync::Arc;

use reflexd_chat::{Route, RunLabel, Usage};
use serde_json::json;

use super::distribution::Distribution;
use crate::routing::RoutingOptions;

/// Some questions about one state. It is cheap to clone, however long the state is.
#[derive(Clone, Debug)]
pub struct DecisionRequest {
    /// The state as the judge reads it: a string as it is, and anything else as JSON.
    pub state: Arc<str>,
    /// The state as a System One upstream gets it.
    pub state_json: Arc<str>,
    pub questions: Vec<Arc<Question>>,
    pub routing: RoutingOptions,
}

/// A request together with its right answer, as a file of labelled rows gives it.
pub struct LabelledRow {
    /// It has exactly one question.
    pub request: DecisionRequest,
    /// The index of the right option.
    pub label: usize,
}

impl LabelledRow {
    pub fn question(&self) -> &Question {
        &self.request.questions[0]
    }
}

#[derive(Debug)]
pub struct Question {
    /// No other question of the request has the same id.
    pub id: String,
    pub kind: QuestionKind,
    pub instructions: String,
    /// A choice has its options in the client's order. A yes or no has `yes` and then `no`, and a
    /// score has its levels from `0` up.
    pub options: Vec<QuestionOption>,
    /// The question as a System One upstream gets it.
    pub json: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuestionKind {
    YesOrNo,
    Choice,
    Score,
}

/// One option of a question.
#[derive(Debug)]
pub struct QuestionOption {
    /// No other option of the question has the same name.
    pub name: String,
    pub description: String,
}

pub struct Answer {
    pub distribution: Distribution,
    pub route: Route,
}

/// The reply to a request.
pub struct DecisionReply {
    pub model: String,
    /// There is one answer for each question, in the same order.
    pub answers: Vec<Answer>,
    pub usage: Usage,
    /// A server that stores runs fills this in.
    pub run: Option<RunLabel>,
}

impl Question {
    /// Makes a question that reflexd itself asks.
    pub fn yes_or_no(instructions: &str) -> Self {
        let option = |name: &str| QuestionOption {
            name: name.into(),
            description: String::new(),
        };
        Self {
            id: "q".into(),
            kind: QuestionKind::YesOrNo,
            instructions: instructions.into(),
            options: vec![option("yes"), option("no")],
            json: json!({"type": "noul", "instructions": instructions}).to_string(),
        }
    }

    /// Makes a choice among texts that reflexd itself asks.
    pub fn among(instructions: &str, texts: &[String]) -> Self {
        let mut options = Vec::new();
        let mut criteria = json!({});
        for (number, text) in (1u32..).zip(texts) {
            criteria[number.to_string()] = json!(text);
            options.push(QuestionOption {
                name: number.to_string(),
                description: text.clone(),
            });
        }
        let json = json!({"type": "choice", "instructions": instructions, "criteria": criteria});
        Self {
            id: "q".into(),
            kind: QuestionKind::Choice,
            instructions: instructions.into(),
            options,
            json: json.to_string(),
        }
    }

    /// The length of the instructions and the options together.
    pub fn text_bytes(&self) -> usize {
        let option_bytes: usize = self
            .options
            .iter()
            .map(|option| option.name.len() + option.description.len())
            .sum();
        self.instructions.len() + option_bytes
    }
}

impl QuestionKind {
    /// The name of this type of question in System One.
    pub fn name(self) -> &'static str {
        match self {
            Self::YesOrNo => "noul",
            Self::Choice => "choice",
            Self::Score => "score",
        }
    }
}
