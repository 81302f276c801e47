//! The end tokens and sampling settings that a checkpoint ships with.

use std::path::Path;

use reflexd_step::{Sampling, Token};
use serde::Deserialize;

use crate::{LoadError, files};

#[derive(Clone, Debug)]
pub struct GenerationDefaults {
    pub end_tokens: Vec<Token>,
    pub sampling: Sampling,
}

#[derive(Default, Deserialize)]
struct EndTokens {
    eos_token_id: Option<OneOrMany>,
}

/// Signed, because some checkpoints write -1 for "none".
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Deserialize)]
struct Settings {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<isize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

impl GenerationDefaults {
    pub(crate) fn read(folder: &Path) -> Result<Self, LoadError> {
        let mut end_tokens = read_end_tokens(&folder.join(files::CONFIG))?;
        let path = folder.join(files::GENERATION_CONFIG);
        if !path.exists() {
            return Ok(Self { end_tokens, sampling: Sampling::default() });
        }
        end_tokens.extend(read_end_tokens(&path)?);
        let sampling =
            files::read_json::<Settings>(&path)?.sampling().map_err(|problem| LoadError::file(&path, problem))?;
        Ok(Self { end_tokens, sampling })
    }
}

fn read_end_tokens(path: &Path) -> Result<Vec<Token>, LoadError> {
    let ids = match files::read_json::<EndTokens>(path)?.eos_token_id {
        None => Vec::new(),
        Some(OneOrMany::One(id)) => vec![id],
        Some(OneOrMany::Many(ids)) => ids,
    };
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok().map(Token)).collect())
}

impl Settings {
    fn sampling(&self) -> Result<Sampling, String> {
        let neutral = Sampling::default();
        let checked = |name: &str, value: Option<f32>, default: f32, max: f32| match value.unwrap_or(default) {
            value if (0.0..=max).contains(&value) => Ok(value),
            value => Err(format!("`{name}` cannot be {value}")),
        };
        let temperature = if self.do_sample == Some(false) { Some(0.0) } else { self.temperature };
        Ok(Sampling {
            temperature: checked("temperature", temperature, neutral.temperature, f32::MAX)?,
            top_k: self.top_k.map_or(neutral.top_k, |top_k| top_k.try_into().unwrap_or(0)),
            top_p: checked("top_p", self.top_p, neutral.top_p, 1.0)?,
            min_p: checked("min_p", self.min_p, neutral.min_p, 1.0)?,
            repetition_penalty: checked(
                "repetition_penalty",
                self.repetition_penalty,
                neutral.repetition_penalty,
                f32::MAX,
            )?,
            ..neutral
        })
    }
}
