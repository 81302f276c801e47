//! Reads traces that give each block of a prompt an id, and no text.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use reflexd_step::{Request, Token};
use serde::Deserialize;

/// The number of tokens that each id of a trace stands for.
const BLOCK_TOKENS: usize = 64;

/// A token's low bits are its block's id, and those above say which file it is from.
const ID_BITS: u32 = 20;

/// This bit is set in the tokens after a prompt's last block, which match nothing.
const UNIQUE_BIT: u32 = 1 << 31;

/// A file, a subagent or a request.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// This counts from the start of the entry that holds this one.
    #[serde(rename = "t")]
    start_seconds: f64,
    #[serde(rename = "in")]
    prompt_tokens: usize,
    hash_ids: Vec<u32>,
    stop: String,
    requests: Vec<Entry>,
}

pub(crate) struct Arrival {
    pub(crate) time: Duration,
    pub(crate) num_tokens: usize,
    pub(crate) calls_a_tool: bool,
    /// The token that fills each block of the prompt.
    blocks: Vec<Token>,
    /// The token that fills the prompt after its last block.
    filler: Token,
}

impl Arrival {
    pub(crate) fn request(&self) -> Request {
        let mut prompt: Vec<Token> = self
            .blocks
            .iter()
            .flat_map(|&token| [token; BLOCK_TOKENS])
            .collect();
        prompt.resize(self.num_tokens, self.filler);
        Request {
            prompt,
            max_tokens: 1,
            ..Request::default()
        }
    }
}

/// Adds the requests in an entry to `arrivals`. What holds the entry starts at `outer_seconds`.
fn collect_arrivals(entry: Entry, file: u32, outer_seconds: f64, arrivals: &mut Vec<Arrival>) {
    let start_seconds = outer_seconds + entry.start_seconds;
    if entry.prompt_tokens > 0 {
        let blocks = entry.hash_ids.iter().map(|id| Token(file << ID_BITS | id));
        arrivals.push(Arrival {
            time: Duration::from_secs_f64(start_seconds),
            num_tokens: entry.prompt_tokens,
            calls_a_tool: entry.stop == "tool_use",
            blocks: blocks.collect(),
            filler: Token(UNIQUE_BIT | arrivals.len() as u32),
        });
    }
    for inner in entry.requests {
        collect_arrivals(inner, file, start_seconds, arrivals);
    }
}

/// Returns the requests of all traces in the order of time. The traces all start at once.
pub(crate) fn read_all(folder: &Path) -> io::Result<Vec<Arrival>> {
    let mut paths = Vec::new();
    for file in fs::read_dir(folder)? {
        let path = file?.path();
        if path.extension() == Some("json".as_ref()) {
            paths.push(path);
        }
    }
    paths.sort();

    let mut arrivals = Vec::new();
    for (file, path) in (0..).zip(paths) {
        let entry = serde_json::from_slice(&fs::read(path)?)?;
        collect_arrivals(entry, file, 0.0, &mut arrivals);
    }
    arrivals.sort_by_key(|arrival| arrival.time);
    Ok(arrivals)
}
