//! Points OpenCode at a server, through a config that lies over the user's.

use std::env;

use anyhow::Context;
use serde_json::{Value, json};

use super::{Connection, KEY_VARIABLE, PROVIDER, Setup};

const OVERLAY: &str = "OPENCODE_CONFIG_CONTENT";

/// The user may have given each of OpenCode's own agents a model.
const AGENTS: [&str; 7] = [
    "build",
    "plan",
    "general",
    "explore",
    "title",
    "summary",
    "compaction",
];

pub(super) fn setup(connection: &Connection) -> anyhow::Result<Setup> {
    let model = format!("{PROVIDER}/{}", connection.model);
    let limit = json!({"context": connection.context, "output": connection.max_output()});
    let mut overlay = json!({
        "model": model,
        "small_model": model,
        "enabled_providers": [PROVIDER],
        "provider": {PROVIDER: {
            "name": "reflexd",
            "npm": "@ai-sdk/openai-compatible",
            "options": {
                "baseURL": connection.openai_url(),
                "apiKey": format!("{{env:{KEY_VARIABLE}}}"),
            },
            "models": {&connection.model: {
                "limit": limit,
                "modalities": {"input": ["text", "image"], "output": ["text"]},
            }},
        }},
    });
    for agent in AGENTS {
        overlay["agent"][agent] = json!({"model": model});
    }

    let own = env::var(OVERLAY).unwrap_or_default();
    if !own.is_empty() {
        let own = serde_json::from_str(&own);
        let own = own.with_context(|| format!("{OVERLAY} must be plain JSON"))?;
        fill_in(&mut overlay, own);
    }
    Ok(Setup {
        key_variable: KEY_VARIABLE,
        variables: vec![(OVERLAY, overlay.to_string())],
        ..Setup::default()
    })
}

/// Adds the members of `more` that `object` lacks, at every depth.
fn fill_in(object: &mut Value, more: Value) {
    let (Value::Object(members), Value::Object(more)) = (object, more) else {
        return;
    };
    for (name, value) in more {
        if let Some(member) = members.get_mut(&name) {
            fill_in(member, value);
        } else {
            members.insert(name, value);
        }
    }
}
