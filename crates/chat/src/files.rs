//! The files of a checkpoint that this crate reads.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenizers::pre_tokenizers::metaspace::PrependScheme;

pub const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";

/// The files that are used if they are there.
pub const OPTIONAL: [&str; 3] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE];

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct LoadError {
    path: PathBuf,
    problem: String,
}

impl LoadError {
    pub(crate) fn new(path: &Path, problem: impl ToString) -> Self {
        Self {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|error| LoadError::new(path, error))?;
    // Windows editors put a byte order mark first.
    Ok(text
        .strip_prefix('\u{feff}')
        .map(str::to_owned)
        .unwrap_or(text))
}

/// What a checkpoint says about its tokenizer besides `tokenizer.json`.
pub(crate) struct TokenizerConfig {
    /// The checkpoint's folder, or its GGUF file.
    source: PathBuf,
    fields: Map<String, Value>,
}

impl TokenizerConfig {
    pub(crate) fn read(folder: &Path) -> Result<Self, LoadError> {
        let mut fields = Map::new();
        for path in [SPECIAL_TOKENS, TOKENIZER_CONFIG]
            .map(|name| folder.join(name))
            .iter()
            .filter(|path| path.exists())
        {
            let file: Map<_, _> = serde_json::from_str(&read_text(path)?)
                .map_err(|error| LoadError::new(path, error))?;
            fields.extend(file.into_iter().filter(|(_, value)| !value.is_null()));
        }
        Ok(Self::new(folder, fields))
    }

    pub(crate) fn new(source: &Path, fields: Map<String, Value>) -> Self {
        Self {
            source: source.to_owned(),
            fields,
        }
    }

    /// `bos_token`, `eos_token` and their like, with their texts.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self
            .fields
            .iter()
            .filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| {
            Some((name.as_str(), token.as_str().or(token["content"].as_str())?))
        })
    }

    /// Where the `LlamaTokenizer` of `transformers` puts a leading space, if that is the checkpoint's class.
    pub(crate) fn llama_prepend_scheme(&self) -> Option<PrependScheme> {
        let flag = |name: &str| self.fields.get(name).and_then(Value::as_bool);
        let scheme = match (flag("add_prefix_space"), flag("legacy")) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        self.fields
            .get("tokenizer_class")?
            .as_str()?
            .starts_with("LlamaTokenizer")
            .then_some(scheme)
    }

    /// The checkpoint's chat template, and the file that it is in.
    pub(crate) fn template(&self) -> Result<Option<(String, PathBuf)>, LoadError> {
        let path = self.source.join(TEMPLATE);
        if path.exists() {
            return Ok(Some((read_text(&path)?, path)));
        }
        let source = match self.fields.get("chat_template") {
            Some(Value::Array(named)) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .map(|entry| &entry["template"]),
            single => single,
        };
        let path = if self.source.is_dir() {
            self.source.join(TOKENIZER_CONFIG)
        } else {
            self.source.clone()
        };
        Ok(source
            .and_then(Value::as_str)
            .map(|source| (source.to_owned(), path)))
    }
}
