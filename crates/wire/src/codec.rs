//! What every protocol's codec is given to decode a request, and what it offers to encode the
//! reply.

use std::sync::Arc;

use reflexd_chat::{ApiError, Event};
use reflexd_step::SamplingParams;

use crate::caller::Caller;
use crate::response_store::ResponseStore;

/// What a codec needs to know of the server.
#[derive(Clone)]
pub struct DecodeContext<'a> {
    /// The model's name, as replies give it.
    pub model: &'a str,
    /// The names that mean something other than `model`. A request for one of them gets a reply
    /// under that name.
    pub routed_models: &'a [String],
    /// The time, in seconds since the Unix epoch.
    pub now: u64,
    /// The defaults for the sampling settings that a request leaves out.
    pub sampling: &'a SamplingParams,
    pub store: Arc<dyn ResponseStore>,
    pub caller: &'a Arc<Caller>,
}

/// Encodes the answer to one request. Each method but `whole` returns the text of any number of
/// server-sent events.
pub trait ReplyEncoder: Send {
    /// Starts the stream, before there is any output.
    fn opening(&mut self) -> String;

    fn push(&mut self, event: Event) -> String;

    fn keep_alive(&mut self) -> String {
        ": keep-alive\n\n".into()
    }

    /// Ends the stream with an error.
    fn fail(&mut self, error: &ApiError) -> String;

    /// Returns the reply as one JSON text, once all its events have been pushed.
    fn whole(&self) -> String;
}
