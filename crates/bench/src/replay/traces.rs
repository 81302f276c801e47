//! Reads the traces of kv-cache-tester and Mooncake, which have no text but only an id for each
//! block of a prompt.

use anyhow::ensure;
use serde::Deserialize;
use serde_json::Value;

use super::blocks::{BlockPrompt, TraceId};
use super::task::{Prompt, Task, Turn};

/// This is Mooncake's block size, which its traces do not state.
const DEFAULT_BLOCK_TOKENS: usize = 512;
const MAX_TOKENS: usize = 1 << 24;

/// A conversation, a subagent or a request.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    block_size: Option<usize>,
    hash_id_scope: String,
    /// When it starts, counted from the start of the entry that holds it.
    #[serde(rename = "t")]
    start: f64,
    #[serde(rename = "in", alias = "input_length")]
    input_tokens: usize,
    #[serde(rename = "out", alias = "output_length")]
    output_tokens: Option<usize>,
    hash_ids: Vec<u64>,
    requests: Vec<Entry>,
}

pub(super) fn is_trace(value: &Value) -> bool {
    value["hash_ids"].is_array() || value["requests"].is_array()
}

/// Collects the requests at every depth, with their starts counted from that of the whole trace.
fn flatten(mut entry: Entry, parent_start: f64, requests: &mut Vec<Entry>) {
    entry.start += parent_start;
    for child in std::mem::take(&mut entry.requests) {
        flatten(child, entry.start, requests);
    }
    if entry.input_tokens > 0 {
        requests.push(entry);
    }
}

/// A subagent's requests take their turns among its parent's, in the order of their starts.
pub(super) fn task(value: &Value, trace: TraceId) -> anyhow::Result<Task> {
    let root = Entry::deserialize(value)?;
    let block_tokens = root.block_size.unwrap_or(DEFAULT_BLOCK_TOKENS);
    ensure!(
        (1..=MAX_TOKENS).contains(&block_tokens),
        "its block_size must be from 1 to {MAX_TOKENS}"
    );
    // In Mooncake's traces each entry is a lone request, and all of them share their ids.
    let has_global_ids = root.requests.is_empty() || root.hash_id_scope == "global";
    let id_scope = if has_global_ids { None } else { Some(trace) };

    let mut requests = Vec::new();
    flatten(root, 0.0, &mut requests);
    requests.sort_by(|a, b| a.start.total_cmp(&b.start));

    let mut turns = Vec::new();
    for (index_in_trace, request) in requests.into_iter().enumerate() {
        ensure!(
            request.input_tokens <= MAX_TOKENS,
            "a request has more than {MAX_TOKENS} tokens"
        );
        let prompt = BlockPrompt {
            trace,
            index_in_trace,
            id_scope,
            block_ids: request.hash_ids,
            block_tokens,
            total_tokens: request.input_tokens,
        };
        turns.push(Turn {
            prompt: Prompt::Blocks(prompt),
            output_tokens: request.output_tokens,
        });
    }
    Ok(turns)
}
