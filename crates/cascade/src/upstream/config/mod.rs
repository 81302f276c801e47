//! An upstream's settings, as the config file gives them.

mod resolve;

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use reflexd_chat::{AUTO, LOCAL};
use reflexd_wire::upstream::{Api, Dialect};
use reqwest::Url;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::prices::Prices;
use super::providers::{Provider, unlisted_dialect};

const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;

const ORIGIN_DIGITS: usize = 12;

const CHAT_TIMEOUT: Duration = Duration::from_secs(120);

/// TypeSafe's clients try for 30 seconds, and should get the local answer before they give up.
const DECISION_TIMEOUT: Duration = Duration::from_secs(20);

/// `extra_body` may not set these fields, since reflexd relies on them to read the reply and to
/// bound its cost.
const RESERVED_FIELDS: [&str; 10] = [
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
    #[serde(default)]
    pub name: String,
    #[serde(rename = "provider")]
    provider_name: Option<String>,
    /// [`Self::resolve`] finds this from the provider's name, the model or the URL.
    #[serde(skip)]
    pub(super) provider: Option<&'static Provider>,
    kind: Option<Kind>,
    url: Option<String>,
    pub(super) model: Option<String>,
    api_key_env: Option<String>,
    pub(super) prices: Option<Prices>,
    #[serde(skip)]
    has_list_prices: bool,
    timeout_s: Option<f64>,
    #[serde(default = "default_concurrency")]
    pub(super) concurrency: NonZeroU16,
    #[serde(default = "default_retries")]
    pub(super) retries: u8,
    pub learn: Option<bool>,
    pub(super) salt_cache: Option<bool>,
    pub(super) max_output_tokens: Option<NonZeroU32>,
    #[serde(default)]
    pub(super) extra_body: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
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
    /// The config's own prices override what a provider reports.
    pub(super) fn believes_reported_cost(&self) -> bool {
        let has_own_prices = self.prices.is_some() && !self.has_list_prices;
        !has_own_prices && self.provider.is_some_and(Provider::reports_cost)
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

    /// The upstream's chat API. One that speaks System One has none.
    pub(super) fn api(&self) -> Option<Api> {
        match self.kind {
            None => Some(self.provider.map_or(Api::Chat, |provider| provider.api)),
            Some(Kind::OpenAi) => Some(Api::Chat),
            Some(Kind::Responses) => Some(Api::Responses),
            Some(Kind::Anthropic) => Some(Api::Messages),
            Some(Kind::SystemOne) => None,
        }
    }

    pub(super) fn dialect(&self, endpoint: &Url) -> Option<Dialect> {
        let api = self.api()?;
        let model = self.model.as_deref().unwrap_or_default();
        let mut dialect = match self.provider {
            Some(provider) => provider.dialect(api, model),
            None => unlisted_dialect(api, endpoint.host_str().unwrap_or_default()),
        };

        // A provider's models can read each other's reasoning, but a router's vendors cannot.
        let (vendor, _) = model.split_once('/').unwrap_or_default();
        let maker = format!("{} {vendor}", endpoint.origin().ascii_serialization());
        dialect.origin = blake3::hash(maker.as_bytes()).to_hex()[..ORIGIN_DIGITS].to_owned();
        Some(dialect)
    }

    /// The lower of the request's limit on output tokens and the config's.
    pub(super) fn output_limit(&self, requested: Option<usize>) -> Option<usize> {
        let configured = self.max_output_tokens.map(|limit| limit.get() as usize);
        match (requested, configured) {
            (Some(requested), Some(configured)) => Some(requested.min(configured)),
            _ => requested.or(configured),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let name = self.name.as_str();
        if name.is_empty() || name.contains(char::is_control) || name == LOCAL || name == AUTO {
            return Err(format!(
                "its name must be one line of text, and neither {LOCAL} nor {AUTO}"
            ));
        }

        let is_timeout_valid = self
            .timeout_s
            .is_none_or(|seconds| seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS);
        if !is_timeout_valid {
            return Err(format!(
                "timeout_s must be above 0 and at most {MAX_TIMEOUT_SECONDS}"
            ));
        }

        for field in RESERVED_FIELDS {
            if self.extra_body.contains_key(field) {
                return Err(format!("extra_body cannot set {field}"));
            }
        }
        if let Some(prices) = &self.prices {
            prices.check()?;
        }
        Ok(())
    }

    /// An error does not repeat the URL, which may hold a secret.
    pub(super) fn endpoint(&self) -> Result<Url, String> {
        let mut url = match Url::parse(self.url.as_deref().unwrap_or_default()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => return Err("its URL must be like https://HOST/v1".into()),
        };

        let route = self.api().map_or("systemone", Api::path);
        let base = match url.path().trim_end_matches('/') {
            "" => "/v1",
            base => base,
        };
        if base.ends_with(&format!("/{route}")) {
            return Err(format!("its URL must end before /{route}"));
        }
        url.set_path(&format!("{base}/{route}"));
        Ok(url)
    }

    /// The name of the variable that holds its key. A provider's is known only after `resolve`.
    pub fn key_variable(&self) -> Option<&str> {
        self.api_key_env.as_deref()
    }

    pub(super) fn api_key(&self) -> Result<Option<String>, String> {
        let variable = self.api_key_env.as_deref().unwrap_or_default();
        if variable.is_empty() {
            return Ok(None);
        }
        // What does not look like a variable's name is probably the key itself, and must stay out
        // of the log.
        let is_name_character = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !variable.chars().all(is_name_character) {
            return Err(
                "api_key_env must be the name of an environment variable, not the key".into(),
            );
        }

        let value = std::env::var(variable).unwrap_or_default();
        let key = value.trim();
        if key.is_empty() {
            return Err(format!(
                "the environment variable {variable}, which should hold its key, is not set"
            ));
        }
        if !key.chars().all(|c| c.is_ascii_graphic()) {
            return Err(format!(
                "the key in {variable} has characters that no key has"
            ));
        }
        Ok(Some(key.to_owned()))
    }
}
