//! Typed questions about a state, and the two protocols that ask them.

mod distribution;
mod form;
mod limits;
mod openai;
mod request;
pub mod system_one;
mod text;

use std::sync::Arc;

use reflexd_chat::ApiError;
use serde_json::Value;

pub use self::distribution::Distribution;
pub use self::form::Form;
pub use self::request::{
    Answer, DecisionReply, DecisionRequest, LabelledRow, Question, QuestionKind, QuestionOption,
};
pub use self::text::{canonical, normalize_text};
use crate::body::parse_object;
use crate::extension::extension_body;
use crate::field::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecisionProtocol {
    SystemOne,
    OpenAi,
}

/// Encodes the reply to one request, and so keeps what that reply repeats of the request.
pub struct DecisionEncoder {
    protocol: DecisionProtocol,
    /// The member `questions`, as the client sent it.
    request_questions: Value,
    questions: Vec<Arc<Question>>,
}

impl DecisionProtocol {
    pub fn path(self) -> &'static str {
        match self {
            Self::SystemOne => "/v1/systemone",
            Self::OpenAi => "/v1/decisions",
        }
    }

    /// The field that holds the state.
    pub fn state_field(self) -> &'static str {
        match self {
            Self::SystemOne => "state",
            Self::OpenAi => "input",
        }
    }

    pub fn decode(self, body: &[u8]) -> Result<(DecisionRequest, DecisionEncoder), ApiError> {
        let decoded = self.decode_body(body);
        match self {
            Self::SystemOne => decoded.map_err(system_one::errors::classify),
            Self::OpenAi => decoded,
        }
    }

    fn decode_body(self, body: &[u8]) -> Result<(DecisionRequest, DecisionEncoder), ApiError> {
        let mut object = parse_object(body)?;
        let request = match self {
            Self::SystemOne => system_one::request::decode(&Field::root(&object), body)?,
            Self::OpenAi => openai::decode(&Field::root(&object))?,
        };
        let encoder = DecisionEncoder {
            protocol: self,
            request_questions: object["questions"].take(),
            questions: request.questions.clone(),
        };
        Ok((request, encoder))
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::SystemOne => system_one::errors::error_body(error),
            Self::OpenAi => crate::openai::error_body(error),
        }
    }
}

impl DecisionEncoder {
    pub fn encode(&self, reply: &DecisionReply) -> String {
        let encode = match self.protocol {
            DecisionProtocol::SystemOne => system_one::reply::encode,
            DecisionProtocol::OpenAi => openai::encode,
        };
        let mut body = encode(&self.request_questions, &self.questions, reply);
        if let Some(extension) = extension_body(None, None, reply.run.as_ref()) {
            body["reflexd"] = extension;
        }
        body.to_string()
    }
}
