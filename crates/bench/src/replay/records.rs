//! Reads recorded requests in any protocol as a task of chat completions.

use anyhow::{Context, anyhow};
use reflexd_user_files::saved_requests::protocol_at;
use reflexd_wire::Protocol;
use reflexd_wire::upstream::{self, Api};
use serde_json::{Map, Value};

use super::task::{Prompt, Task, Turn};

pub(super) fn is_record(value: &Value) -> bool {
    value["path"].is_string()
}

/// Requests that are not chats, such as decisions and text completions, are left out.
pub(super) fn task(records: &[Value]) -> anyhow::Result<Task> {
    let mut turns = Vec::new();
    for (record, number) in records.iter().zip(1..) {
        let Ok(protocol) = protocol_at(record["path"].as_str().unwrap_or_default()) else {
            continue;
        };
        let body = as_chat_completion(protocol, &record["body"])
            .with_context(|| format!("request {number}"))?;
        if let Some(body) = body {
            turns.push(Turn {
                prompt: Prompt::Recorded(body),
                output_tokens: output_tokens(&record["reply"]),
            });
        }
    }
    Ok(turns)
}

/// Returns `None` for a text completion.
fn as_chat_completion(protocol: Protocol, body: &Value) -> anyhow::Result<Option<Value>> {
    let decoded = protocol.conversation_of(body.to_string().as_bytes());
    let Some(conversation) = &decoded.map_err(|error| anyhow!(error.message))? else {
        return Ok(None);
    };

    let turn = upstream::UpstreamTurn {
        model: None,
        conversation,
        sampling: &Map::new(),
        stop: &[],
        max_tokens: None,
        is_chat: false,
    };
    let body = upstream::Dialect::plain(Api::Chat).request(turn);
    Ok(Some(body))
}

fn output_tokens(reply: &Value) -> Option<usize> {
    let usage = &reply["usage"];
    let count = usage["completion_tokens"]
        .as_u64()
        .or(usage["output_tokens"].as_u64())?;
    Some(count as usize)
}
