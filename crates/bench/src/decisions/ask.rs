//! Puts one decision to a server, by whichever route it has.

use std::time::{Duration, Instant};

use reflexd_chat::LOCAL;
use reflexd_wire::decisions::{LabelledRow, system_one};
use serde_json::{Map, Value, json};

use crate::client::errors::RequestError;
use crate::client::{CHAT, Client};
use crate::costs::stated_fee;

const SYSTEM_ONE: &str = "systemone";
const MAX_CHAT_TOKENS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// The route for decisions, which a cascade has.
    SystemOne,
    /// A chat completion with a JSON schema, for any other server.
    Chat,
}

pub(super) struct Answer {
    pub(super) latency: Duration,
    pub(super) is_right: bool,
    /// Whether the local model answered. Only a cascade says so.
    pub(super) is_kept: Option<bool>,
    /// What a cascade says that it paid upstream.
    pub(super) fee_usd: Option<f64>,
}

impl Route {
    pub(super) async fn detect(client: &Client) -> Result<Self, RequestError> {
        if client.has_route(SYSTEM_ONE).await? {
            Ok(Self::SystemOne)
        } else {
            Ok(Self::Chat)
        }
    }

    pub(super) fn path(self) -> &'static str {
        match self {
            Self::SystemOne => SYSTEM_ONE,
            Self::Chat => CHAT,
        }
    }

    pub(super) async fn ask(
        self,
        client: &Client,
        model: &str,
        row: &LabelledRow,
    ) -> Result<Answer, RequestError> {
        match self {
            Self::SystemOne => ask_system_one(client, model, row).await,
            Self::Chat => ask_chat(client, model, row).await,
        }
    }
}

async fn ask_system_one(
    client: &Client,
    model: &str,
    row: &LabelledRow,
) -> Result<Answer, RequestError> {
    let body = system_one::request_body(model, &row.request, &Map::new());
    let sent_at = Instant::now();
    let reply = client.post(SYSTEM_ONE, body).await?;
    let latency = sent_at.elapsed();

    let question = &row.request.questions[0];
    let given =
        system_one::read_answer(&reply, question).map_err(|cause| format!("the server {cause}"))?;
    let routing = &reply["answers"][&question.id]["reflexd"];
    if routing["degraded"] == true {
        return Err("an answer was degraded, since no upstream gave one".into());
    }
    Ok(Answer {
        latency,
        is_right: given.mode() == row.label,
        is_kept: routing["tier"].as_str().map(|name| name == LOCAL),
        fee_usd: stated_fee(routing),
    })
}

/// An answer outside the options counts as wrong, and not as a failure.
async fn ask_chat(client: &Client, model: &str, row: &LabelledRow) -> Result<Answer, RequestError> {
    let body = chat_body(model, row).to_string();
    let sent_at = Instant::now();
    let reply = client.post(CHAT, body).await?;
    let latency = sent_at.elapsed();

    let text = reply["choices"][0]["message"]["content"]
        .as_str()
        .ok_or("a reply had no text")?;
    let given: Value = serde_json::from_str(text).unwrap_or_default();
    let right_option = &row.request.questions[0].options[row.label];
    Ok(Answer {
        latency,
        is_right: given["answer"] == right_option.name,
        is_kept: None,
        fee_usd: None,
    })
}

fn chat_body(model: &str, row: &LabelledRow) -> Value {
    let question = &row.request.questions[0];
    let options: Map<String, Value> = question
        .options
        .iter()
        .map(|option| (option.name.clone(), json!(option.description)))
        .collect();
    let names: Vec<&String> = options.keys().collect();
    let schema = json!({
        "type": "object",
        "properties": {"answer": {"type": "string", "enum": names}},
        "required": ["answer"],
        "additionalProperties": false,
    });

    let task = json!({"question": question.instructions, "options": options});
    let system = format!(
        "{task}\nThe user sends a state. \
         Reply in JSON, with the name of the best option as `answer`."
    );
    json!({
        "model": model,
        "temperature": 0,
        "max_tokens": MAX_CHAT_TOKENS,
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "content": *row.request.state},
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "decision", "strict": true, "schema": schema},
        },
    })
}
