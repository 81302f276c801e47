//! Traces that have no text, only an id for each block of a prompt: kv-cache-tester's and Mooncake's.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::ensure;
use fastrand::Rng;
use serde::Deserialize;
use serde_json::Value;

use super::{Prompt, Task, Turn};
use crate::raw::PLAIN_TOKENS;

/// Mooncake's, whose traces do not say.
const USUAL_BLOCK_TOKENS: usize = 512;
const MAX_TOKENS: usize = 1 << 24;

/// A conversation, a subagent or a request.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    block_size: Option<usize>,
    hash_id_scope: String,
    /// From the start of what holds it.
    t: f64,
    #[serde(alias = "input_length")]
    r#in: usize,
    #[serde(alias = "output_length")]
    out: Option<usize>,
    hash_ids: Vec<u64>,
    requests: Vec<Entry>,
}

pub(super) struct Blocks {
    /// Equal ids are equal blocks only within this.
    scope: Option<[usize; 2]>,
    ids: Vec<u64>,
    block_tokens: usize,
    tokens: usize,
    /// Tells this request from all others.
    place: ([usize; 2], usize),
}

impl Blocks {
    /// The tokens after the last block match no other request's.
    pub(super) fn tokens(&self, shrink: usize, mark: u64) -> Vec<u32> {
        fn random(seed: impl Hash, count: usize) -> impl Iterator<Item = u32> {
            let mut hasher = DefaultHasher::new();
            seed.hash(&mut hasher);
            let mut random = Rng::with_seed(hasher.finish());
            (0..count).map(move |_| random.u32(PLAIN_TOKENS))
        }
        let (count, end_of) = (self.tokens.div_ceil(shrink), |blocks: usize| {
            blocks * self.block_tokens / shrink
        });
        let blocks = self
            .ids
            .iter()
            .enumerate()
            .flat_map(|(at, id)| random((mark, self.scope, id), end_of(at + 1) - end_of(at)));
        blocks
            .chain(random((mark, self.place), count))
            .take(count)
            .collect()
    }
}

pub(super) fn is_trace(value: &Value) -> bool {
    value["hash_ids"].is_array() || value["requests"].is_array()
}

fn flatten(mut entry: Entry, start: f64, requests: &mut Vec<Entry>) {
    entry.t += start;
    std::mem::take(&mut entry.requests)
        .into_iter()
        .for_each(|inner| flatten(inner, entry.t, requests));
    if entry.r#in > 0 {
        requests.push(entry);
    }
}

/// `place` is the trace's file, and its place in that. A subagent's requests take their turn among its parent's.
pub(super) fn task(value: &Value, place: [usize; 2]) -> anyhow::Result<Task> {
    let entry = Entry::deserialize(value)?;
    let block_tokens = entry.block_size.unwrap_or(USUAL_BLOCK_TOKENS);
    ensure!(
        (1..=MAX_TOKENS).contains(&block_tokens),
        "its block_size must be from 1 to {MAX_TOKENS}"
    );
    let scope = (!entry.requests.is_empty() && entry.hash_id_scope != "global").then_some(place);
    let mut requests = Vec::new();
    flatten(entry, 0.0, &mut requests);
    requests.sort_by(|a, b| a.t.total_cmp(&b.t));
    let turn = |(number, request): (usize, Entry)| {
        ensure!(
            request.r#in <= MAX_TOKENS,
            "a request has more than {MAX_TOKENS} tokens"
        );
        let blocks = Blocks {
            scope,
            ids: request.hash_ids,
            block_tokens,
            tokens: request.r#in,
            place: (place, number),
        };
        Ok(Turn {
            prompt: Prompt::Blocks(blocks),
            output_tokens: request.out,
        })
    };
    requests.into_iter().enumerate().map(turn).collect()
}
