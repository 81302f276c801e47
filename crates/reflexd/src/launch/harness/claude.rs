//! Points Claude Code at a server, through its variables and `--settings`.

use serde_json::{Value, json};

use super::{Connection, Setup, words};

/// Each of these would send Claude Code's requests, or a credential of the user's, elsewhere.
const PROVIDER_VARIABLES: [&str; 13] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_PROFILE",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_GATEWAY_AUTH",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];

/// Claude Code asks for these in its subagents and its side requests. The variable for Opus is
/// left out, since with it Claude Code may rewrite `"model": "opus"` in the user's settings.
const MODEL_VARIABLES: [&str; 5] = [
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

pub(super) fn setup(connection: &Connection) -> Setup {
    let mut variables = vec![
        ("ANTHROPIC_BASE_URL", connection.endpoint.to_string()),
        // A subagent's own choice of model would win without this.
        ("CLAUDE_CODE_SUBAGENT_MODEL_FORCE", "1".to_owned()),
        // With this, it ignores the providers, keys and key helpers in its settings files.
        ("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1".to_owned()),
    ];
    for name in MODEL_VARIABLES {
        variables.push((name, connection.model.clone()));
    }
    let limits = [
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", connection.context),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", connection.max_output()),
    ];
    let limits = limits.map(|(name, tokens)| (name, tokens.to_string()));
    // They are in the environment too, in case the user gives a `--settings` of their own.
    variables.extend(limits.clone());
    // Other variables in those files override the environment, and `--settings` overrides the
    // files. WebSearch needs Anthropic's hosted search.
    let settings = json!({
        "env": Value::from_iter(limits),
        "permissions": {"deny": ["WebSearch"]},
    });
    Setup {
        key_variable: "ANTHROPIC_AUTH_TOKEN",
        variables,
        unset: PROVIDER_VARIABLES.map(str::to_owned).into(),
        arguments: words([
            "--model",
            &connection.model,
            "--settings",
            &settings.to_string(),
        ]),
        ..Setup::default()
    }
}
