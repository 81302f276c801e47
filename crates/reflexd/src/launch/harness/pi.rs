//! Points Pi at a server, through an extension.

use serde_json::json;

use super::{Connection, KEY_VARIABLE, PROVIDER, Setup, words};

/// Pi has no overlay for its `models.json`, but an extension can add a provider.
pub(super) fn setup(connection: &Connection) -> Setup {
    let provider = json!({
        "name": "reflexd",
        "baseUrl": connection.openai_url(),
        "api": "openai-completions",
        "apiKey": format!("${KEY_VARIABLE}"),
        "models": [{
            "id": connection.model,
            "name": connection.model,
            "reasoning": false,
            "input": ["text", "image"],
            "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
            "contextWindow": connection.context,
            "maxTokens": connection.max_output(),
        }],
    });
    Setup {
        key_variable: KEY_VARIABLE,
        extension: Some(format!(
            "export default (pi) => pi.registerProvider(\"{PROVIDER}\", {provider});"
        )),
        arguments: words(["--provider", PROVIDER, "--model", &connection.model]),
        ..Setup::default()
    }
}
