//! The protocols that generate text. Each turns a body into a query, and into an encoder for the
//! events that answer it.

use std::sync::Arc;

use reflexd_chat::{ApiError, Conversation, FieldNames, LOCAL, Query};
use serde_json::Value;

use crate::body::parse_with_history;
use crate::codec::{DecodeContext, ReplyEncoder};
use crate::field::Field;
use crate::openai::Endpoint;
use crate::response_store::NoStore;
use crate::routing::RoutingOptions;
use crate::{infill, messages, openai, responses};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Chat,
    Completions,
    Responses,
    Messages,
    Infill,
}

pub struct DecodedRequest {
    pub query: Query,
    pub routing: RoutingOptions,
    pub is_streamed: bool,
    pub encoder: Box<dyn ReplyEncoder>,
    /// The memory taken by the history of the stored response that the request continues, if any.
    pub history_bytes: usize,
}

impl Protocol {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Infill => "/infill",
        }
    }

    /// The names by which errors that are found after decoding refer to the request's fields.
    pub fn field_names(self) -> FieldNames {
        FieldNames {
            prompt: self.prompt_field(),
            format: self.format_field(),
        }
    }

    /// The field that holds a request's prompt.
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat | Self::Messages => "messages",
            Self::Completions => "prompt",
            Self::Responses => "input",
            Self::Infill => "input_prefix",
        }
    }

    /// The field that holds the schema of the answer.
    pub fn format_field(self) -> &'static str {
        match self {
            Self::Chat | Self::Completions | Self::Infill => "response_format",
            Self::Responses => "text.format",
            Self::Messages => "output_config.format",
        }
    }

    /// Decodes a request. Unknown fields are ignored, unless they look like a typo in a field that
    /// keeps the request private.
    pub fn decode(
        self,
        body: &[u8],
        context: &DecodeContext<'_>,
    ) -> Result<DecodedRequest, ApiError> {
        let body = parse_with_history(body)?;
        let request = Field::root(&body);

        let mut routing = RoutingOptions::decode(&request)?;
        routing.caller = Arc::clone(context.caller);

        let mut context = context.clone();
        // Claude Code drops the thinking of replies that name another model than it asked for.
        if let Some(model) = &routing.model
            && (self == Self::Messages || context.routed_models.contains(model))
        {
            context.model = model;
        }

        let history_bytes = match self {
            Self::Responses => responses::history::parsed_size(&request, &context)?,
            Self::Chat | Self::Completions | Self::Messages | Self::Infill => 0,
        };
        let (query, encoder) = match self {
            Self::Chat => openai::decode(Endpoint::Chat, &request, &context)?,
            Self::Completions => openai::decode(Endpoint::Completions, &request, &context)?,
            Self::Responses => responses::decode(&request, &context)?,
            Self::Messages => messages::decode(&request, &context)?,
            Self::Infill => infill::decode(&request, &context)?,
        };
        Ok(DecodedRequest {
            query,
            routing,
            is_streamed: request.flag("stream")?,
            encoder,
            history_bytes,
        })
    }

    /// Decodes a recorded request, away from any server. A text completion has no conversation.
    pub fn conversation_of(self, body: &[u8]) -> Result<Option<Conversation>, ApiError> {
        let context = DecodeContext {
            model: LOCAL,
            routed_models: &[],
            now: 0,
            sampling: &Default::default(),
            store: Arc::new(NoStore),
            caller: &Arc::default(),
        };
        Ok(self.decode(body, &context)?.query.conversation().cloned())
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::Chat | Self::Completions | Self::Responses | Self::Infill => {
                openai::error_body(error)
            }
            Self::Messages => messages::error_body(error),
        }
    }
}
