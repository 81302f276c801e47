//! Traces that give each block of a prompt an id, and no text.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use reflexd_step::{Request, Token};
use serde::Deserialize;

const BLOCK_TOKENS: usize = 64;

/// A token's bits say which file it is from, or that it is after the last block and matches nothing.
const ID_BITS: u32 = 20;
const UNIQUE: u32 = 1 << 31;

/// A file, a subagent or a request. Times count from the start of what holds it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    t: f64,
    r#in: usize,
    hash_ids: Vec<u32>,
    stop: String,
    requests: Vec<Entry>,
}

pub(crate) struct Arrival {
    pub(crate) time: Duration,
    pub(crate) tokens: usize,
    pub(crate) calls_a_tool: bool,
    blocks: Vec<Token>,
    filler: Token,
}

impl Arrival {
    pub(crate) fn request(&self) -> Request {
        let mut prompt: Vec<Token> = self
            .blocks
            .iter()
            .flat_map(|&block| [block; BLOCK_TOKENS])
            .collect();
        prompt.resize(self.tokens, self.filler);
        Request {
            prompt,
            max_tokens: 1,
            ..Request::default()
        }
    }
}

fn flatten(entry: Entry, file: u32, start: f64, arrivals: &mut Vec<Arrival>) {
    if entry.r#in > 0 {
        arrivals.push(Arrival {
            time: Duration::from_secs_f64(start + entry.t),
            tokens: entry.r#in,
            calls_a_tool: entry.stop == "tool_use",
            blocks: entry
                .hash_ids
                .iter()
                .map(|id| Token(file << ID_BITS | id))
                .collect(),
            filler: Token(UNIQUE | arrivals.len() as u32),
        });
    }
    entry
        .requests
        .into_iter()
        .for_each(|inner| flatten(inner, file, start + entry.t, arrivals));
}

/// All start at once.
pub(crate) fn read_all(folder: &Path) -> io::Result<Vec<Arrival>> {
    let mut paths: Vec<_> = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<_>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    });
    paths.sort();
    let mut arrivals = Vec::new();
    for (file, path) in (0..).zip(paths) {
        flatten(
            serde_json::from_slice(&fs::read(path)?)?,
            file,
            0.0,
            &mut arrivals,
        );
    }
    arrivals.sort_by_key(|arrival| arrival.time);
    Ok(arrivals)
}
