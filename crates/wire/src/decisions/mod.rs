//! Typed questions about a state, and the two protocols that ask them.

mod distribution;
mod openai;
pub mod system_one;

use std::sync::Arc;

use reflexd_chat::{ApiError, Route, Usage};
use serde_json::Value;

pub use self::distribution::Distribution;
use crate::Wishes;
use crate::field::{Field, parse_object};

const MAX_QUESTIONS: usize = 400;
const MAX_OPTIONS: usize = 255;

const NO_IMAGES: &str = "the judge reads text and JSON, and no images";

/// It is cheap to clone, however long its state.
#[derive(Clone, Debug)]
pub struct Inquiry {
    /// Text as it is, and anything else as JSON.
    pub state: Arc<str>,
    /// The state as a System One upstream gets it.
    pub state_json: Arc<str>,
    pub questions: Vec<Arc<Question>>,
    pub wishes: Wishes,
}

#[derive(Debug)]
pub struct Question {
    /// Unique within its inquiry.
    pub id: String,
    pub kind: Kind,
    pub instructions: String,
    /// In the client's order. For a yes or no, `yes` and then `no`. For a score, the levels from `0` up.
    pub options: Vec<Alternative>,
    /// The question as a System One upstream gets it.
    pub json: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    YesOrNo,
    Choice,
    Score,
}

#[derive(Debug)]
pub struct Alternative {
    /// Unique within its question.
    pub name: String,
    pub description: String,
}

pub struct Answer {
    pub distribution: Distribution,
    pub route: Route,
}

/// One answer for each question, in order.
pub struct Verdict {
    pub model: String,
    pub answers: Vec<Answer>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecisionProtocol {
    SystemOne,
    OpenAi,
}

/// Keeps what a reply repeats of its request.
pub struct VerdictEncoder {
    protocol: DecisionProtocol,
    request_questions: Value,
    questions: Vec<Arc<Question>>,
}

impl Question {
    /// Of its instructions and its options.
    pub fn text_bytes(&self) -> usize {
        let options = self
            .options
            .iter()
            .map(|option| option.name.len() + option.description.len());
        self.instructions.len() + options.sum::<usize>()
    }

    /// One of reflexd's own.
    pub fn yes_or_no(instructions: &str) -> Self {
        let options = ["yes", "no"]
            .map(|name| Alternative {
                name: name.into(),
                description: String::new(),
            })
            .into();
        let json = serde_json::json!({"type": "noul", "instructions": instructions}).to_string();
        Self {
            id: "q".into(),
            kind: Kind::YesOrNo,
            instructions: instructions.into(),
            options,
            json,
        }
    }
}

impl Kind {
    /// What System One calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::YesOrNo => "noul",
            Self::Choice => "choice",
            Self::Score => "score",
        }
    }
}

impl DecisionProtocol {
    pub fn path(self) -> &'static str {
        if self == Self::SystemOne {
            "/v1/systemone"
        } else {
            "/v1/decisions"
        }
    }

    /// The field that holds the state.
    pub fn state_field(self) -> &'static str {
        if self == Self::SystemOne {
            "state"
        } else {
            "input"
        }
    }

    pub fn decode(self, body: &[u8]) -> Result<(Inquiry, VerdictEncoder), ApiError> {
        let decode = || {
            let mut value = parse_object(body)?;
            let inquiry = match self {
                Self::SystemOne => system_one::decode(&Field::root(&value), body)?,
                Self::OpenAi => openai::decode(&Field::root(&value))?,
            };
            let (request_questions, questions) =
                (value["questions"].take(), inquiry.questions.clone());
            Ok((
                inquiry,
                VerdictEncoder {
                    protocol: self,
                    request_questions,
                    questions,
                },
            ))
        };
        decode().map_err(|error| {
            if self == Self::SystemOne {
                system_one::with_schema_status(error)
            } else {
                error
            }
        })
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        if self == Self::SystemOne {
            system_one::error_body(error)
        } else {
            crate::openai::error_body(error)
        }
    }
}

impl VerdictEncoder {
    pub fn encode(&self, verdict: &Verdict) -> String {
        match self.protocol {
            DecisionProtocol::SystemOne => {
                system_one::encode(&self.request_questions, &self.questions, verdict)
            }
            DecisionProtocol::OpenAi => {
                openai::encode(&self.request_questions, &self.questions, verdict)
            }
        }
        .to_string()
    }
}

fn as_text(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The items of a list or a map, which must have at least one.
fn counted<T>(
    field: &Field<'_>,
    items: impl Iterator<Item = T>,
    most: usize,
    what: &str,
) -> Result<Vec<T>, ApiError> {
    let items: Vec<T> = items.take(most + 1).collect();
    if (1..=most).contains(&items.len()) {
        Ok(items)
    } else {
        Err(field.error(&format!("must hold 1 to {most} {what}")))
    }
}
