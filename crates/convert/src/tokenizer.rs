//! Copies the tokenizer and the other small files into a converted checkpoint.

use std::fs;
use std::path::Path;

use anyhow::Context;
use reflexd_chat::files::{OPTIONAL, TOKENIZER};
use reflexd_checkpoint::files;
use reflexd_step::Token;
use reflexd_user_files::text_file;
use serde_json::{Value, json};

use crate::passages::Opening;

/// `added_opening` is a token that the copy must put before every text.
pub fn copy_tokenizer(
    from: &Path,
    to: &Path,
    added_opening: Option<&Opening>,
) -> anyhow::Result<()> {
    for name in OPTIONAL
        .into_iter()
        .chain([TOKENIZER, files::GENERATION_CONFIG])
        .filter(|name| from.join(name).exists())
    {
        let copy = || {
            let mut text = text_file::read(&from.join(name))?;
            if let (
                TOKENIZER,
                Some(Opening {
                    token,
                    text: spelling,
                    ..
                }),
            ) = (name, added_opening)
            {
                let mut tokenizer: Value = serde_json::from_str(&text)?;
                tokenizer["post_processor"] = opening_with(*token, spelling);
                text = tokenizer.to_string();
            }
            anyhow::Ok(fs::write(to.join(name), text)?)
        };
        copy().with_context(|| format!("cannot copy {name} to {}", to.display()))?;
    }
    Ok(())
}

/// A post-processor, as `tokenizer.json` spells it.
fn opening_with(token: Token, spelling: &str) -> Value {
    let (opening, text) = (
        json!({"SpecialToken": {"id": spelling, "type_id": 0}}),
        |id| json!({"Sequence": {"id": id, "type_id": 0}}),
    );
    json!({
        "type": "TemplateProcessing", "single": [opening, text("A")], "pair": [opening, text("A"), text("B")],
        "special_tokens": {spelling: {"id": spelling, "ids": [token.0], "tokens": [spelling]}},
    })
}
