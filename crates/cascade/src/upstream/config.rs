//! An upstream tier, as the config file gives it.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use reflexd_chat::LOCAL;
use reflexd_wire::upstream::Api;
use reqwest::Url;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::billing::Prices;
use crate::AUTO;

const DAY_SECONDS: f64 = 86_400.0;

const CHAT_TIMEOUT: Duration = Duration::from_secs(120);

/// TypeSafe's clients try for 30 seconds, and should get the local answer before they give up.
const DECISION_TIMEOUT: Duration = Duration::from_secs(20);

/// reflexd reads the reply, and bounds its cost, by these.
const OWN_FIELDS: [&str; 10] = [
    "model",
    "messages",
    "input",
    "state",
    "questions",
    "stream",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpstreamConfig {
    pub name: String,
    #[serde(default)]
    kind: Kind,
    url: String,
    pub(super) model: Option<String>,
    api_key_env: Option<String>,
    pub(super) prices: Option<Prices>,
    timeout_s: Option<f64>,
    #[serde(default = "default_concurrency")]
    pub(super) concurrency: NonZeroU16,
    #[serde(default = "default_retries")]
    pub(super) retries: u8,
    pub(super) learn: Option<bool>,
    pub(super) salt_cache: Option<bool>,
    pub(super) max_output_tokens: Option<NonZeroU32>,
    #[serde(default)]
    pub(super) extra_body: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    OpenAi,
    Responses,
    Anthropic,
    SystemOne,
}

fn default_concurrency() -> NonZeroU16 {
    const { NonZeroU16::new(16).unwrap() }
}

fn default_retries() -> u8 {
    2
}

impl UpstreamConfig {
    /// The tier of `--upstream`. It needs no key unless `key_variable` is given.
    pub fn shorthand(url: String, model: Option<String>, key_variable: Option<&str>) -> Self {
        Self {
            name: "upstream".into(),
            kind: Kind::OpenAi,
            url,
            model,
            api_key_env: key_variable.map(str::to_owned),
            prices: None,
            timeout_s: None,
            concurrency: default_concurrency(),
            retries: default_retries(),
            learn: None,
            salt_cache: None,
            max_output_tokens: None,
            extra_body: Map::new(),
        }
    }

    pub fn has_prices(&self) -> bool {
        self.prices.is_some()
    }

    pub(super) fn chat_timeout(&self) -> Duration {
        self.timeout_s.map_or(CHAT_TIMEOUT, Duration::from_secs_f64)
    }

    pub(super) fn decision_timeout(&self) -> Duration {
        self.timeout_s
            .map_or(DECISION_TIMEOUT, Duration::from_secs_f64)
    }

    /// `None` for System One.
    pub(super) fn api(&self) -> Option<Api> {
        match self.kind {
            Kind::OpenAi => Some(Api::Chat),
            Kind::Responses => Some(Api::Responses),
            Kind::Anthropic => Some(Api::Messages),
            Kind::SystemOne => None,
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let reserved = OWN_FIELDS
            .into_iter()
            .find(|name| self.extra_body.contains_key(*name));
        if self.name.is_empty()
            || self.name.contains(char::is_control)
            || [LOCAL, AUTO].contains(&&*self.name)
        {
            Err(format!(
                "its name must be one line of text, and neither {LOCAL} nor {AUTO}"
            ))
        } else if !self
            .timeout_s
            .is_none_or(|seconds| seconds > 0.0 && seconds <= DAY_SECONDS)
        {
            Err(format!(
                "timeout_s must be above 0 and at most {DAY_SECONDS}"
            ))
        } else if let Some(name) = reserved {
            Err(format!("extra_body cannot set {name}"))
        } else {
            self.prices.as_ref().map_or(Ok(()), Prices::check)
        }
    }

    /// The message does not repeat the URL, which may hold a secret.
    pub(super) fn endpoint(&self) -> Result<Url, String> {
        let url = Url::parse(&self.url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("its URL must be like https://HOST/v1")?;
        let (base, route) = (
            url.path().trim_end_matches('/'),
            self.api().map_or("systemone", Api::path),
        );
        if base.ends_with(&format!("/{route}")) {
            return Err(format!("its URL must end before /{route}"));
        }
        url.set_path(&format!(
            "{}/{route}",
            if base.is_empty() { "/v1" } else { base }
        ));
        Ok(url)
    }

    pub(super) fn key(&self) -> Result<Option<String>, String> {
        let Some(variable) = &self.api_key_env else {
            return Ok(None);
        };
        // What looks like no variable's name is probably the key itself, and must stay out of the log.
        if !variable
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_')
        {
            return Err(
                "api_key_env must be the name of an environment variable, not the key".into(),
            );
        }
        match std::env::var(variable).unwrap_or_default().trim() {
            "" => Err(format!(
                "the environment variable {variable}, which should hold its key, is not set"
            )),
            key if key.chars().all(|c| c.is_ascii_graphic()) => Ok(Some(key.to_owned())),
            _ => Err(format!(
                "the key in {variable} has characters that no key has"
            )),
        }
    }
}
