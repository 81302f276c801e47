//! Puts typed questions to an upstream. One that speaks System One gets them unchanged, and a chat
//! model gets a request for JSON.

use std::sync::Arc;

use reflexd_chat::{FinishReason, Reply};
use reflexd_wire::decisions::{DecisionRequest, Distribution, system_one};
use reflexd_wire::upstream::{Dialect, ReplyDecoder, UpstreamTurn};
use serde_json::{Map, Value};

use super::billing::Bill;
use super::call::Attempt;
use super::estimate::{Purpose, RequestShape};
use super::failure::{Failure, FailureKind};
use super::request::VerbatimRequest;
use super::transport::ResponseBody;
use super::turn_request::TurnRequest;
use super::{Upstream, question_prompt};
use crate::ledger::Cost;

/// The limit on output leaves this much room for reasoning, which counts towards it.
const REASONING_TOKENS: usize = 4096;
const MAX_TOKENS_PER_ANSWER: usize = 64;

/// There is a result for each question, so that one bad answer does not spoil the others.
type Answers = Vec<Result<Distribution, Failure>>;

/// What all the callers that share a call get.
#[derive(Clone)]
pub(super) struct SharedResult {
    answers: Result<Answers, Failure>,
    bill: Bill,
}

impl Upstream {
    /// Identical requests share one call, and the first caller to get its result bears the cost.
    pub(crate) async fn decide(
        self: &Arc<Self>,
        request: DecisionRequest,
        purpose: Purpose,
    ) -> (Answers, Cost) {
        let question_count = request.questions.len();
        let key = single_flight_key(&request);
        let work = Arc::clone(self).ask(request, purpose);
        let Some(SharedResult { answers, bill }) = self.decisions_in_flight.run(key, work).await
        else {
            let failure = Failure::new(FailureKind::Skipped, "could not be called");
            return (vec![Err(failure); question_count], Cost::default());
        };

        let answers = answers.unwrap_or_else(|failure| vec![Err(failure); question_count]);
        (answers, bill.take())
    }

    async fn ask(self: Arc<Self>, request: DecisionRequest, purpose: Purpose) -> SharedResult {
        let bill = Bill::new(&request.routing.caller, &request.routing.cache_scope());
        let answers = match &self.dialect {
            Some(dialect) => self.ask_chat_model(dialect, &request, &bill).await,
            None => self.ask_system_one(&request, &bill).await,
        };

        if let Ok(answers) = &answers {
            match answers.iter().find_map(|answer| answer.as_ref().err()) {
                Some(failure) => self.report(failure, &bill),
                None => self.report_success(),
            }
            let shape = RequestShape::of_request(&request);
            self.estimator.observe(shape, purpose, bill.usage());
        }
        SharedResult { answers, bill }
    }

    async fn ask_system_one(
        &self,
        request: &DecisionRequest,
        bill: &Bill,
    ) -> Result<Answers, Failure> {
        let config = &self.config;
        let model = config.model.as_deref().unwrap_or(system_one::DEFAULT_MODEL);
        let mut extra = config.extra_body.clone();
        if config.salt_cache == Some(true) {
            extra.insert("cache_salt".into(), Value::from(&*bill.cache_salt));
        }
        let mut outgoing = VerbatimRequest {
            body: system_one::request_body(model, request, &extra),
            text_bytes: request.state.len(),
            max_output_tokens: MAX_TOKENS_PER_ANSWER * request.questions.len(),
        };

        let read = |body, attempt, _: &VerbatimRequest| read_system_one_reply(body, attempt);
        let reply = self.call(&mut outgoing, bill, read).await?;
        let answers = request
            .questions
            .iter()
            .map(|question| system_one::read_answer(&reply, question).map_err(Failure::bad_answer));
        Ok(answers.collect())
    }

    async fn ask_chat_model(
        &self,
        dialect: &Dialect,
        request: &DecisionRequest,
        bill: &Bill,
    ) -> Result<Answers, Failure> {
        let default_limit = REASONING_TOKENS + MAX_TOKENS_PER_ANSWER * request.questions.len();
        let limit = self.config.output_limit(None).unwrap_or(default_limit);
        let conversation = question_prompt::conversation(request);
        let sampling = Map::from_iter([("temperature".into(), 0.into())]);
        let turn = UpstreamTurn {
            model: None,
            conversation: &conversation,
            sampling: &sampling,
            stop: &[],
            max_tokens: Some(limit),
            is_chat: false,
        };
        let mut outgoing = TurnRequest::new(self, dialect, turn, bill);

        let read = |body, attempt, sent: &TurnRequest<'_>| {
            read_chat_reply(body, attempt, sent.decoder(), limit)
        };
        let reply = self.call(&mut outgoing, bill, read).await?;
        let mut answers = Vec::new();
        for (index, question) in request.questions.iter().enumerate() {
            let answer = question_prompt::read_answer(&reply, index, question);
            answers.push(answer.map_err(Failure::bad_answer));
        }
        Ok(answers)
    }
}

/// The key includes the scope. If two scopes shared a call, one could learn what the other asks,
/// and have it pay.
fn single_flight_key(request: &DecisionRequest) -> blake3::Hash {
    let scope = blake3::hash(request.routing.cache_scope().as_bytes());
    let body = system_one::request_body("", request, &Map::new());
    blake3::keyed_hash(scope.as_bytes(), body.as_bytes())
}

async fn read_system_one_reply(body: ResponseBody, mut attempt: Attempt) -> Result<Value, Failure> {
    let reply = attempt.read_json(body).await?;
    if let Some(usage) = system_one::read_usage(&reply) {
        attempt.charge.update_from_system_one(usage);
    }
    if !reply["answers"].is_object() {
        return Err(Failure::transient("sent a reply without answers"));
    }
    Ok(reply)
}

/// Returns the JSON object that the model answered with. `limit` is its limit on output tokens.
async fn read_chat_reply(
    body: ResponseBody,
    mut attempt: Attempt,
    mut decoder: ReplyDecoder,
    limit: usize,
) -> Result<Map<String, Value>, Failure> {
    let json = attempt.read_json(body).await?;
    let decoded = match decoder.push_whole(&json) {
        Ok(()) => decoder.finish(),
        Err(cause) => Err(cause),
    };
    // A reply that cannot be decoded is paid for too.
    attempt.charge.update(&decoder);
    let events = decoded.map_err(|cause| attempt.charge.fail(cause))?;

    let mut reply = Reply::default();
    for event in events {
        reply.absorb(event);
    }
    let choice = reply.choices.pop().unwrap_or_default();
    match question_prompt::last_object(&choice.text) {
        Some(object) => Ok(object),
        None if choice.finish == Some(FinishReason::Length) => Err(Failure::bad_answer(format!(
            "had not answered within {limit} tokens"
        ))),
        None => Err(Failure::bad_answer("answered with no JSON object")),
    }
}
