//! Points Codex at a server, through `-c` flags.

use std::ffi::OsString;

use super::{Connection, KEY_VARIABLE, PROVIDER, Setup, words};

pub(super) fn setup(connection: &Connection) -> Setup {
    let string = |text: &str| toml::Value::from(text).to_string();
    let provider = format!("model_providers.{PROVIDER}");
    let overrides = [
        format!("model={}", string(&connection.model)),
        format!("review_model={}", string(&connection.model)),
        format!("model_context_window={}", connection.context),
        format!("model_provider={}", string(PROVIDER)),
        format!("{provider}.name={}", string("reflexd")),
        format!("{provider}.base_url={}", string(&connection.openai_url())),
        format!("{provider}.wire_api={}", string("responses")),
        format!("{provider}.env_key={}", string(KEY_VARIABLE)),
        format!("web_search={}", string("disabled")),
    ];
    Setup {
        key_variable: KEY_VARIABLE,
        arguments: overrides
            .iter()
            .flat_map(|pair| words(["-c", pair]))
            .collect(),
        ..Setup::default()
    }
}

/// A `-c` after a subcommand makes Codex forget every `-c` before that, and the turn would go to
/// the user's usual provider. So ours go beside the user's last one.
pub(super) fn last_override(arguments: &[OsString]) -> Option<usize> {
    let end = arguments.iter().position(|argument| argument == "--");
    let options = &arguments[..end.unwrap_or(arguments.len())];
    options.iter().rposition(|argument| {
        let argument = argument.to_string_lossy();
        argument.starts_with("-c") || argument == "--config" || argument.starts_with("--config=")
    })
}
