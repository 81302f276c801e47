//! Copies the tokenizer and the other small files into a converted checkpoint.

use std::fs;
use std::path::Path;

use anyhow::Context;
use reflexd_chat::files::{OPTIONAL, TOKENIZER};
use reflexd_checkpoint::files;
use reflexd_user_files::text_file;
use serde_json::{Map, Value, json};

use crate::passages::FirstToken;

/// `added_first_token` is a token that the copy must put before every text.
pub fn copy_tokenizer(
    from: &Path,
    to: &Path,
    added_first_token: Option<&FirstToken>,
) -> anyhow::Result<()> {
    let names = OPTIONAL
        .into_iter()
        .chain([TOKENIZER, files::GENERATION_CONFIG]);
    for name in names {
        let source = from.join(name);
        if !source.exists() {
            continue;
        }
        let destination = to.join(name);
        let copied = match added_first_token {
            Some(first_token) if name == TOKENIZER => {
                copy_with_first_token(&source, &destination, first_token)
            }
            _ => copy_text(&source, &destination),
        };
        copied.with_context(|| format!("cannot copy {name} to {}", to.display()))?;
    }
    Ok(())
}

fn copy_text(source: &Path, destination: &Path) -> anyhow::Result<()> {
    let text = text_file::read(source)?;
    fs::write(destination, text)?;
    Ok(())
}

fn copy_with_first_token(
    source: &Path,
    destination: &Path,
    first_token: &FirstToken,
) -> anyhow::Result<()> {
    let text = text_file::read(source)?;
    let mut tokenizer: Map<String, Value> = serde_json::from_str(&text)?;
    tokenizer.insert("post_processor".into(), post_processor(first_token));
    fs::write(destination, Value::Object(tokenizer).to_string())?;
    Ok(())
}

/// A post-processor that puts this token before every text, as `tokenizer.json` spells one.
fn post_processor(first_token: &FirstToken) -> Value {
    let name = &first_token.text;
    let special = json!({"SpecialToken": {"id": name, "type_id": 0}});
    let first_text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let second_text = json!({"Sequence": {"id": "B", "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [special, first_text],
        "pair": [special, first_text, second_text],
        "special_tokens": {name: {"id": name, "ids": [first_token.token.0], "tokens": [name]}},
    })
}
