//! The flags and variables that point each harness at a server, above the user's own settings.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;

use anyhow::Context;
use clap::ValueEnum;
use serde_json::{Value, json};

use super::discovery::Endpoint;

/// Harnesses merge providers of one name, and the user may have one called `reflexd`.
const PROVIDER: &str = "reflexd-launch";

const KEY_VARIABLE: &str = "REFLEXD_LAUNCH_KEY";

/// Claude Code compacts this many tokens before the room for a reply begins.
const CLAUDE_COMPACTION_MARGIN: usize = 13_000;

/// Each of these would send Claude Code's requests, or a credential of the user's, elsewhere.
const CLAUDE_PROVIDER_VARIABLES: [&str; 13] = [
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
const CLAUDE_MODEL_VARIABLES: [&str; 5] = [
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

const OPENCODE_OVERLAY: &str = "OPENCODE_CONFIG_CONTENT";

/// The user may have given each of OpenCode's own agents a model.
const OPENCODE_AGENTS: [&str; 7] = [
    "build",
    "plan",
    "general",
    "explore",
    "title",
    "summary",
    "compaction",
];

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Harness {
    Claude,
    Codex,
    Opencode,
    Pi,
}

/// What a harness has to know.
pub(super) struct Connection {
    pub(super) endpoint: Endpoint,
    pub(super) key: String,
    pub(super) model: String,
    pub(super) context: usize,
    /// The server's secrets are in these, so the harness must not inherit them.
    pub(super) secret_variables: BTreeSet<String>,
}

/// How to run a harness. The key is no part of it, so that it can be shown.
#[derive(Default)]
pub(super) struct Setup {
    pub(super) key_variable: &'static str,
    pub(super) variables: Vec<(&'static str, String)>,
    pub(super) unset: BTreeSet<String>,
    /// The source of a module, whose file goes before the arguments as `--extension FILE`.
    pub(super) extension: Option<String>,
    pub(super) arguments: Vec<OsString>,
}

impl Connection {
    fn openai_url(&self) -> String {
        format!("{}/v1", self.endpoint)
    }

    /// Harnesses keep this much of the context free, so it must be small in a small one.
    fn max_output(&self) -> usize {
        let share = (self.context / 8).clamp(4096, 32_000);
        share.min(self.context / 2)
    }
}

impl Harness {
    pub(super) fn program(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Opencode => "opencode",
            Self::Pi => "pi",
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Claude => "Claude Code",
            Self::Codex => "Codex",
            Self::Opencode => "OpenCode",
            Self::Pi => "Pi",
        }
    }

    pub(super) fn install_command(self) -> &'static str {
        match self {
            Self::Claude => "npm install -g @anthropic-ai/claude-code",
            Self::Codex => "npm install -g @openai/codex",
            Self::Opencode => "npm install -g opencode-ai",
            Self::Pi => "npm install -g --ignore-scripts @earendil-works/pi-coding-agent",
        }
    }

    pub(super) fn context_warning(self, connection: &Connection) -> Option<String> {
        let (first_prompt, margin) = match self {
            Self::Claude => (12_000, CLAUDE_COMPACTION_MARGIN),
            Self::Codex => (9_500, 0),
            Self::Opencode => (7_700, 0),
            Self::Pi => (1_500, 0),
        };
        let consequence = if connection.context <= first_prompt {
            "does not fit"
        } else if connection.context <= first_prompt + margin + connection.max_output() {
            "leaves it no room to work"
        } else {
            return None;
        };
        Some(format!(
            "warning: {}'s first prompt takes about {first_prompt} tokens, which {consequence}; \
             serve with a larger --context, or another model",
            self.title()
        ))
    }

    /// Claude Code reads only its last `--settings`.
    pub(super) fn override_warning(self, passed_on: &[OsString]) -> Option<&'static str> {
        let options = passed_on.iter().map(|argument| argument.to_string_lossy());
        let has_settings = options
            .take_while(|option| option != "--")
            .any(|option| option == "--settings" || option.starts_with("--settings="));
        (matches!(self, Self::Claude) && has_settings).then_some(
            "warning: your --settings replaces that of `launch`, so WebSearch is not denied, and \
             a CLAUDE_CODE_MAX_CONTEXT_TOKENS in your settings overrides the server's context",
        )
    }

    pub(super) fn setup(
        self,
        connection: &Connection,
        passed_on: &[OsString],
    ) -> anyhow::Result<Setup> {
        let mut setup = match self {
            Self::Claude => claude(connection),
            Self::Codex => codex(connection),
            Self::Opencode => opencode(connection)?,
            Self::Pi => pi(connection),
        };
        let position = match self {
            Self::Codex => last_codex_override(passed_on).unwrap_or(0),
            _ => 0,
        };
        let (before, after) = passed_on.split_at(position);
        setup.arguments = [before, &setup.arguments, after].concat();
        if matches!(self, Self::Codex) {
            // Its shared background server would have neither our settings nor the key.
            setup.arguments.insert(0, "--no-daemon".into());
        }
        setup.unset.extend(connection.secret_variables.clone());
        setup.unset.remove(setup.key_variable);
        setup.variables.extend(proxy_exceptions(connection));
        Ok(setup)
    }
}

fn claude(connection: &Connection) -> Setup {
    let mut variables = vec![
        ("ANTHROPIC_BASE_URL", connection.endpoint.to_string()),
        // A subagent's own choice of model would win without this.
        ("CLAUDE_CODE_SUBAGENT_MODEL_FORCE", "1".to_owned()),
        // With this, it ignores the providers, keys and key helpers in its settings files.
        ("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1".to_owned()),
    ];
    for name in CLAUDE_MODEL_VARIABLES {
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
        unset: CLAUDE_PROVIDER_VARIABLES.map(str::to_owned).into(),
        arguments: words([
            "--model",
            &connection.model,
            "--settings",
            &settings.to_string(),
        ]),
        ..Setup::default()
    }
}

fn codex(connection: &Connection) -> Setup {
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
fn last_codex_override(arguments: &[OsString]) -> Option<usize> {
    let end = arguments.iter().position(|argument| argument == "--");
    let options = &arguments[..end.unwrap_or(arguments.len())];
    options.iter().rposition(|argument| {
        let argument = argument.to_string_lossy();
        argument.starts_with("-c") || argument == "--config" || argument.starts_with("--config=")
    })
}

fn opencode(connection: &Connection) -> anyhow::Result<Setup> {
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
    for agent in OPENCODE_AGENTS {
        overlay["agent"][agent] = json!({"model": model});
    }

    let own = env::var(OPENCODE_OVERLAY).unwrap_or_default();
    if !own.is_empty() {
        let own = serde_json::from_str(&own);
        let own = own.with_context(|| format!("{OPENCODE_OVERLAY} must be plain JSON"))?;
        fill_in(&mut overlay, own);
    }
    Ok(Setup {
        key_variable: KEY_VARIABLE,
        variables: vec![(OPENCODE_OVERLAY, overlay.to_string())],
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

/// Pi has no overlay for its `models.json`, but an extension can add a provider.
fn pi(connection: &Connection) -> Setup {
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

/// Harnesses would send even a request for loopback to the user's HTTP proxy. Some read the
/// variable in one case, and some in the other.
fn proxy_exceptions(connection: &Connection) -> Vec<(&'static str, String)> {
    let value_of = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let has_proxy = ["http_proxy", "https_proxy", "all_proxy"]
        .iter()
        .any(|name| value_of(name).or(value_of(&name.to_uppercase())).is_some());
    let Some(host) = connection.endpoint.loopback_host().filter(|_| has_proxy) else {
        return Vec::new();
    };
    let hosts = match value_of("no_proxy").or(value_of("NO_PROXY")) {
        Some(all) if all == "*" => all,
        Some(others) => format!("{others},{host}"),
        None => host.to_owned(),
    };
    vec![("no_proxy", hosts.clone()), ("NO_PROXY", hosts)]
}

fn words<const N: usize>(words: [&str; N]) -> Vec<OsString> {
    words.map(OsString::from).into()
}
