//! The flags and variables that point each harness at a server, above the user's own settings.

use std::collections::BTreeSet;
mod claude;
mod codex;
mod opencode;
mod pi;

use std::env;
use std::ffi::OsString;

use clap::ValueEnum;

use crate::discovery::Endpoint;

/// Harnesses merge providers of one name, and the user may have one called `reflexd`.
const PROVIDER: &str = "reflexd-launch";

const KEY_VARIABLE: &str = "REFLEXD_LAUNCH_KEY";

/// Claude Code compacts this many tokens before the room for a reply begins.
const CLAUDE_COMPACTION_MARGIN: usize = 13_000;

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
            Self::Claude => claude::setup(connection),
            Self::Codex => codex::setup(connection),
            Self::Opencode => opencode::setup(connection)?,
            Self::Pi => pi::setup(connection),
        };
        let position = match self {
            Self::Codex => codex::last_override(passed_on).unwrap_or(0),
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
