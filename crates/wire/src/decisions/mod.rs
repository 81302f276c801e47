//! Typed questions about a state, and the two protocols that ask them.

mod distribution;
mod inquiry;
mod limits;
mod openai;
pub mod system_one;

use std::sync::Arc;

use reflexd_chat::ApiError;
use serde_json::Value;

pub use self::distribution::Distribution;
pub use self::inquiry::{Alternative, Answer, Inquiry, Kind, Question, Verdict};
use crate::body::parse_object;
use crate::field::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecisionProtocol {
    SystemOne,
    OpenAi,
}

/// Encodes the reply to one request, and so keeps what that reply repeats of the request.
pub struct VerdictEncoder {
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

    pub fn decode(self, body: &[u8]) -> Result<(Inquiry, VerdictEncoder), ApiError> {
        let decoded = self.decode_body(body);
        match self {
            Self::SystemOne => decoded.map_err(system_one::errors::classify),
            Self::OpenAi => decoded,
        }
    }

    fn decode_body(self, body: &[u8]) -> Result<(Inquiry, VerdictEncoder), ApiError> {
        let mut request = parse_object(body)?;
        let inquiry = match self {
            Self::SystemOne => system_one::request::decode(&Field::root(&request), body)?,
            Self::OpenAi => openai::decode(&Field::root(&request))?,
        };
        let encoder = VerdictEncoder {
            protocol: self,
            request_questions: request["questions"].take(),
            questions: inquiry.questions.clone(),
        };
        Ok((inquiry, encoder))
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::SystemOne => system_one::errors::error_body(error),
            Self::OpenAi => crate::openai::error_body(error),
        }
    }
}

impl VerdictEncoder {
    pub fn encode(&self, verdict: &Verdict) -> String {
        let encode = match self.protocol {
            DecisionProtocol::SystemOne => system_one::reply::encode,
            DecisionProtocol::OpenAi => openai::encode,
        };
        encode(&self.request_questions, &self.questions, verdict).to_string()
    }
}
