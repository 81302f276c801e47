//! The API keys that a server takes. Only their hashes are kept, and no message quotes one.

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use reflexd_chat::ApiError;
use reflexd_wire::Caller;
use serde::Deserialize;

const MAX_NAME_BYTES: usize = 64;

/// A `[[keys]]` table of the config file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct KeyConfig {
    name: String,
    key: Option<String>,
    key_env: Option<String>,
    #[serde(default)]
    pub operator: bool,
    requests_per_minute: Option<NonZeroU32>,
    pub daily_budget_usd: Option<f64>,
}

impl KeyConfig {
    pub fn key_variable(&self) -> Option<&str> {
        self.key_env.as_deref()
    }

    pub fn secret(&self) -> anyhow::Result<String> {
        match (&self.key, &self.key_env) {
            (Some(secret), None) => Ok(secret.clone()),
            // The field may hold the key itself by mistake, so the error does not quote it.
            (None, Some(variable)) => std::env::var(variable)
                .map_err(|_| anyhow!("the variable that key_env names is not set")),
            _ => bail!("it needs one of key and key_env"),
        }
    }
}

/// Whether a number of dollars can be a budget.
pub fn is_an_amount(usd: f64) -> bool {
    usd >= 0.0 && usd.is_finite()
}

/// The keys as the user has given them.
pub struct KeyOptions<'a> {
    pub api_key: &'a [String],
    pub operator_key: &'a [String],
    pub keys: &'a [KeyConfig],
    /// The rate limit of each key that has none of its own.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The daily budget of each key that has none of its own.
    pub key_budget_usd: Option<f64>,
}

pub struct Keys(Vec<Key>);

pub(crate) struct Key {
    hash: blake3::Hash,
    pub(crate) caller: Arc<Caller>,
    rate: Option<RateLimit>,
}

#[derive(PartialEq, Eq)]
enum Role {
    Client,
    Operator,
}

struct RateLimit {
    per_minute: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
}

impl Keys {
    pub fn new(options: &KeyOptions<'_>) -> anyhow::Result<Self> {
        ensure!(
            options.key_budget_usd.is_none_or(is_an_amount),
            "--key-budget-usd must be 0 or more"
        );

        let mut keys = Vec::new();
        for secret in options.api_key {
            let key = Key::unnamed(secret, Role::Client, options);
            keys.push(key.context("--api-key")?);
        }
        for secret in options.operator_key {
            let key = Key::unnamed(secret, Role::Operator, options);
            keys.push(key.context("--operator-key")?);
        }
        for (number, config) in (1..).zip(options.keys) {
            let key = Key::named(config, options);
            keys.push(key.with_context(|| format!("table {number} of [[keys]]"))?);
        }

        check_distinct(&keys, options)?;
        let has_limits = options.requests_per_minute.is_some() || options.key_budget_usd.is_some();
        ensure!(
            !keys.is_empty() || !has_limits,
            "--requests-per-minute and --key-budget-usd are for keys, and there are none; \
             give --api-key"
        );
        Ok(Self(keys))
    }
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|key| key.caller.name.as_str()).collect()
    }

    /// Hashes compare in constant time, and all of them are compared, so that the time this takes
    /// says nothing about any key.
    pub(crate) fn find(&self, sent: &[u8]) -> Option<&Key> {
        let hash = blake3::hash(sent);
        let mut found = None;
        for key in &self.0 {
            if key.hash == hash {
                found = Some(key);
            }
        }
        found
    }

    /// On a server without keys anyone is an operator, and a key that they send only keeps their
    /// cache apart.
    pub fn caller(&self, sent: Option<&[u8]>) -> Option<Arc<Caller>> {
        if self.is_empty() {
            let scope = sent.map(scope_of).unwrap_or_default();
            return Some(Arc::new(Caller {
                scope,
                is_operator: true,
                ..Caller::default()
            }));
        }
        self.find(sent?).map(|key| Arc::clone(&key.caller))
    }
}

impl KeyOptions<'_> {
    /// Says where the key at `index` was given. A variable is named since it is easily forgotten.
    fn origin(&self, index: usize) -> String {
        let unnamed = self.api_key.len() + self.operator_key.len();
        if index < self.api_key.len() {
            "by --api-key, REFLEXD_API_KEY or api_key".to_owned()
        } else if index < unnamed {
            "by --operator-key, REFLEXD_OPERATOR_KEY or operator_key".to_owned()
        } else {
            format!("as {} in [[keys]]", self.keys[index - unnamed].name)
        }
    }
}

fn check_distinct(keys: &[Key], options: &KeyOptions<'_>) -> anyhow::Result<()> {
    for (index, key) in keys.iter().enumerate() {
        let name = &key.caller.name;
        let earlier = &keys[..index];
        if let Some(same) = earlier.iter().position(|other| other.hash == key.hash) {
            let first = options.origin(same);
            let second = options.origin(index);
            bail!("one key is given twice, {first}, and {second}; remove or unset one of them");
        }
        ensure!(
            earlier.iter().all(|other| other.caller.name != *name),
            "two keys are named {name}"
        );
    }
    Ok(())
}

fn scope_of(secret: &[u8]) -> String {
    blake3::hash(secret).to_hex().to_string()
}

impl Key {
    fn unnamed(secret: &str, role: Role, options: &KeyOptions<'_>) -> anyhow::Result<Self> {
        let scope = scope_of(secret.as_bytes());
        let caller = Caller {
            name: format!("key-{}", &scope[..8]),
            scope,
            is_operator: role == Role::Operator,
            daily_budget_usd: options.key_budget_usd,
        };
        Self::new(secret, caller, options.requests_per_minute)
    }

    /// Its scope follows its name, so that a new secret keeps its cache and its heads.
    fn named(config: &KeyConfig, options: &KeyOptions<'_>) -> anyhow::Result<Self> {
        let name = config.name.clone();
        let is_plain = name
            .chars()
            .all(|c| c.is_alphanumeric() || "-_.@".contains(c));
        ensure!(
            is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a name has 1 to {MAX_NAME_BYTES} letters, digits or signs of -_.@"
        );
        ensure!(
            config.daily_budget_usd.is_none_or(is_an_amount),
            "daily_budget_usd must be 0 or more"
        );
        let secret = config.secret()?;
        ensure!(
            secret != name,
            "the name is shown in logs, so it must not be the key"
        );

        let caller = Caller {
            scope: format!("key:{name}"),
            name,
            is_operator: config.operator,
            daily_budget_usd: config.daily_budget_usd.or(options.key_budget_usd),
        };
        let per_minute = config.requests_per_minute.or(options.requests_per_minute);
        Self::new(&secret, caller, per_minute)
    }
    fn new(secret: &str, caller: Caller, per_minute: Option<NonZeroU32>) -> anyhow::Result<Self> {
        ensure!(!secret.is_empty(), "a key is empty");
        ensure!(
            secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "a key must be ASCII with no spaces, to fit in a header"
        );
        let rate = per_minute.map(|per_minute| RateLimit {
            per_minute,
            limiter: RateLimiter::direct(Quota::per_minute(per_minute)),
        });
        Ok(Self {
            hash: blake3::hash(secret.as_bytes()),
            caller: Arc::new(caller),
            rate,
        })
    }

    pub(crate) fn count_request(&self) -> Result<(), ApiError> {
        let Some(rate) = &self.rate else {
            return Ok(());
        };
        let Err(refusal) = rate.limiter.check() else {
            return Ok(());
        };

        let wait = refusal.wait_time_from(rate.limiter.clock().now());
        let wait_s = wait.as_secs() as u32 + 1;
        let limit = rate.per_minute;
        let message =
            format!("This API key may send {limit} requests a minute. Try again in {wait_s} s.");
        Err(ApiError::too_many("rate_limit_exceeded", wait_s, message))
    }
}
