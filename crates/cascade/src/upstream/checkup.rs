//! Tries an upstream with one tiny turn and one decision, on the paths that real requests take.

use std::sync::Arc;

use reflexd_chat::{Choice, Conversation, Message, Query, Reply, Role, Tool, ToolChoice};
use reflexd_wire::RoutingOptions;
use reflexd_wire::decisions::{DecisionRequest, Question};
use serde_json::json;

use super::Upstream;
use super::billing::Bill;
use super::chat::Delivery;
use super::estimate::Purpose;
use super::failure::{Failure, FailureKind};
use super::passback_memory::PassbackMemory;
use crate::ledger::Cost;

/// This leaves room for reasoning, which counts towards the limit.
const MAX_OUTPUT_TOKENS: usize = 2048;

const TOOL: &str = "get_weather";
const STATE: &str = "The sky is blue.";

pub struct Checkup {
    /// It is `None` for an upstream that makes only decisions.
    pub turn: Option<Check>,
    pub decision: Check,
    /// How requests had to be changed before the upstream took them. Each follows its name.
    pub corrections: Vec<String>,
}

pub struct Check {
    pub problem: Option<Problem>,
    /// It is `None` if the upstream has no prices.
    pub usd: Option<f64>,
    pub input_tokens: usize,
    pub output_tokens: usize,
}

pub struct Problem {
    /// This is worded to follow the upstream's name.
    pub cause: String,
    pub cure: &'static str,
}

impl Upstream {
    pub async fn checkup(self: &Arc<Self>) -> Checkup {
        let mut turn = None;
        if self.dialect.is_some() {
            let bill = Bill::new(&Arc::default(), "");
            let failure = self.try_tool_round(&bill).await.err();
            turn = Some(self.check_of(failure, bill.take()));
        }

        let (answers, cost) = self.decide(question(), Purpose::Answer).await;
        let failure = answers.into_iter().find_map(Result::err);

        let corrections = self.corrections.current();
        Checkup {
            turn,
            decision: self.check_of(failure, cost),
            corrections: corrections.iter().map(|one| one.description()).collect(),
        }
    }

    /// The call's result is sent back too, since providers are strictest about that request.
    async fn try_tool_round(self: &Arc<Self>, bill: &Bill) -> Result<(), Failure> {
        let mut conversation = opening();
        let reply = self.whole_reply(&conversation, bill).await?;
        if reply.calls.is_empty() {
            return Err(Failure::no_call());
        }

        let results: Vec<Message> = reply
            .calls
            .iter()
            .map(|call| Message::tool_result(Some(&call.id), "Sunny".into()))
            .collect();
        conversation.messages.push(Message {
            reasoning: reply.reasoning,
            passback: reply.passback,
            calls: reply.calls,
            ..Message::new(Role::Assistant, reply.text)
        });
        conversation.messages.extend(results);
        conversation.calls.mode = ToolChoice::Auto;
        self.whole_reply(&conversation, bill).await?;
        Ok(())
    }

    async fn whole_reply(
        self: &Arc<Self>,
        conversation: &Conversation,
        bill: &Bill,
    ) -> Result<Choice, Failure> {
        let memory = Arc::new(PassbackMemory::default());
        let reply = self
            .chat(
                &short_query(),
                conversation,
                &memory,
                Delivery::Buffered,
                bill,
            )
            .await?;

        let mut whole = Reply::default();
        for event in reply.buffered() {
            whole.absorb(event.clone());
        }
        Ok(whole.choices.pop().unwrap_or_default())
    }

    fn check_of(&self, failure: Option<Failure>, cost: Cost) -> Check {
        Check {
            problem: failure.map(|failure| Problem {
                cause: self.sanitize(&failure.cause),
                cure: cure(failure.kind),
            }),
            usd: cost.usd(),
            input_tokens: cost.usage.prompt_tokens,
            output_tokens: cost.usage.generated_tokens,
        }
    }
}

fn opening() -> Conversation {
    let parameters = json!({
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    });
    let description = "Gives the weather in a city.";
    let tool = Tool::function(TOOL.into(), description.into(), parameters);
    let request = "Look up the weather in Oslo, and tell me in one word.";
    let mut conversation = Conversation {
        messages: vec![Message::new(Role::User, request)],
        tools: vec![tool],
        ..Conversation::default()
    };
    conversation.calls.mode = ToolChoice::Required;
    conversation
}

/// An upstream is given its conversation apart from the query, so this has no prompt.
fn short_query() -> Query {
    Query::new(Vec::new(), MAX_OUTPUT_TOKENS)
}

fn question() -> DecisionRequest {
    DecisionRequest {
        state: STATE.into(),
        state_json: json!(STATE).to_string().into(),
        questions: vec![Arc::new(Question::yes_or_no("Does this name a colour?"))],
        routing: RoutingOptions::default(),
    }
}

fn cure(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Transient { .. } => "try again later, or check its URL and the network",
        FailureKind::Timeout => "raise its timeout_s, or try again later",
        FailureKind::Misconfigured => "check its URL, its kind and its model's name",
        FailureKind::BadKey => "put a valid key into the variable that its api_key_env names",
        FailureKind::NoCredit => "add credit to the account",
        FailureKind::Refused => "check its model's name, its kind and its extra_body",
        FailureKind::Overflow | FailureKind::TooLarge => {
            "lower its max_output_tokens, or give it a longer context"
        }
        FailureKind::NoCall => "choose a model that calls tools, and have its server parse them",
        FailureKind::BadAnswer => "choose a stronger model, or raise its max_output_tokens",
        FailureKind::Skipped => "try again later",
        FailureKind::BudgetSpent => "raise --daily-budget-usd, or wait for the next UTC day",
    }
}
