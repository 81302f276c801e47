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
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct KeyConfig {
    name: String,
    key: Option<String>,
    key_env: Option<String>,
    #[serde(default)]
    operator: bool,
    requests_per_minute: Option<NonZeroU32>,
    pub daily_budget_usd: Option<f64>,
}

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
    rate: Option<(NonZeroU32, DefaultDirectRateLimiter)>,
}

impl Keys {
    pub fn new(options: &KeyOptions<'_>) -> anyhow::Result<Self> {
        ensure!(
            options.key_budget_usd.is_none_or(is_an_amount),
            "--key-budget-usd must be 0 or more"
        );
        let mut keys = Vec::new();
        for (flag, secrets, is_operator) in [
            ("--api-key", options.api_key, false),
            ("--operator-key", options.operator_key, true),
        ] {
            for secret in secrets {
                keys.push(Key::unnamed(secret, is_operator, options).context(flag)?);
            }
        }
        for (config, number) in options.keys.iter().zip(1..) {
            keys.push(
                Key::named(config, options)
                    .with_context(|| format!("table {number} of [[keys]]"))?,
            );
        }
        for (index, Key { hash, caller, .. }) in keys.iter().enumerate() {
            let (name, earlier) = (&caller.name, &keys[..index]);
            if let Some(twin) = earlier.iter().find(|other| other.hash == *hash) {
                bail!(
                    "one key is given twice, as {} and as {name}",
                    twin.caller.name
                );
            }
            ensure!(
                earlier.iter().all(|other| other.caller.name != *name),
                "two keys are named {name}"
            );
        }
        ensure!(
            !keys.is_empty()
                || (options.requests_per_minute.is_none() && options.key_budget_usd.is_none()),
            "--requests-per-minute and --key-budget-usd are for keys, and there are none; give --api-key"
        );
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|key| key.caller.name.as_str()).collect()
    }

    /// Hashes compare in constant time, and all of them are compared.
    pub(crate) fn find(&self, sent: &[u8]) -> Option<&Key> {
        let hash = blake3::hash(sent);
        self.0.iter().fold(
            None,
            |found, key| if key.hash == hash { Some(key) } else { found },
        )
    }

    /// Where there are no keys anyone is an operator, and what they send as one only keeps their cache apart.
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

fn scope_of(secret: &[u8]) -> String {
    blake3::hash(secret).to_hex().to_string()
}

impl Key {
    fn unnamed(secret: &str, is_operator: bool, options: &KeyOptions<'_>) -> anyhow::Result<Self> {
        let scope = scope_of(secret.as_bytes());
        let (name, daily_budget_usd) = (format!("key-{}", &scope[..8]), options.key_budget_usd);
        Self::new(
            secret,
            Caller {
                scope,
                name,
                is_operator,
                daily_budget_usd,
            },
            options.requests_per_minute,
        )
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
        let secret = match (&config.key, &config.key_env) {
            (Some(secret), None) => secret.clone(),
            // It may hold the key itself by mistake, so it is not quoted.
            (None, Some(variable)) => std::env::var(variable)
                .map_err(|_| anyhow!("the variable that key_env names is not set"))?,
            _ => bail!("it needs one of key and key_env"),
        };
        ensure!(
            secret != name,
            "the name is shown in logs, so it must not be the key"
        );
        let (scope, daily_budget_usd) = (
            format!("key:{name}"),
            config.daily_budget_usd.or(options.key_budget_usd),
        );
        let caller = Caller {
            scope,
            name,
            is_operator: config.operator,
            daily_budget_usd,
        };
        Self::new(
            &secret,
            caller,
            config.requests_per_minute.or(options.requests_per_minute),
        )
    }

    fn new(secret: &str, caller: Caller, per_minute: Option<NonZeroU32>) -> anyhow::Result<Self> {
        ensure!(!secret.is_empty(), "a key is empty");
        ensure!(
            secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "a key must be ASCII with no spaces, to fit in a header"
        );
        let rate = per_minute.map(|limit| (limit, RateLimiter::direct(Quota::per_minute(limit))));
        Ok(Self {
            hash: blake3::hash(secret.as_bytes()),
            caller: Arc::new(caller),
            rate,
        })
    }

    pub(crate) fn count_request(&self) -> Result<(), ApiError> {
        let Some((limit, limiter)) = &self.rate else {
            return Ok(());
        };
        limiter.check().map_err(|refusal| {
            let wait_s = refusal.wait_time_from(limiter.clock().now()).as_secs() as u32 + 1;
            let message = format!(
                "This API key may send {limit} requests a minute. Try again in {wait_s} s."
            );
            ApiError::too_many("rate_limit_exceeded", wait_s, message)
        })
    }
}
