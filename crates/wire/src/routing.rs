//! Decodes what a request says about who may answer it and whose cache it shares: `model`,
//! `cache_salt` and the member `reflexd`.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use reflexd_chat::ApiError;
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::field::Field;
use crate::run_names::{RunNames, decode_name};
use crate::typos::refuse_near_misses;

/// The values that `max_loss` may have. To certify a smaller loss would need a larger sample than
/// is kept.
pub const MAX_LOSS_RANGE: RangeInclusive<f64> = 0.001..=0.5;

const MAX_SALT_BYTES: usize = 1024;

/// How readily a request goes to an upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Nothing leaves the machine.
    Local,
    Fast,
    Balanced,
    Quality,
    /// Every answer is an upstream's, and the local one is only learned and recorded.
    Shadow,
}

impl Policy {
    /// The loosest comes first.
    pub const WITH_A_BUDGET: [Self; 3] = [Self::Fast, Self::Balanced, Self::Quality];

    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Fast => "fast",
            Self::Balanced => "balanced",
            Self::Quality => "quality",
            Self::Shadow => "shadow",
        }
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "local" => Ok(Self::Local),
            "fast" => Ok(Self::Fast),
            "balanced" => Ok(Self::Balanced),
            "quality" => Ok(Self::Quality),
            "shadow" => Ok(Self::Shadow),
            _ => Err("must be local, fast, balanced, quality or shadow"),
        }
    }
}

/// A request's routing options.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutingOptions {
    pub model: Option<String>,
    pub policy: Option<Policy>,
    pub threshold: Option<f64>,
    pub max_loss: Option<f64>,
    /// The server knows the caller from the API key, not from the body.
    pub caller: Arc<Caller>,
    pub cache_salt: String,
    pub names: RunNames,
    /// `None` leaves recall to the setting for the task.
    pub recall: Option<bool>,
}

impl RoutingOptions {
    /// Requests share cached tokens only if this is the same. No caller's scope has a line break,
    /// so no salt can reach into another caller's cache.
    pub fn cache_scope(&self) -> String {
        match self.cache_salt.as_str() {
            "" => self.caller.scope.clone(),
            salt => format!("{}\n{salt}", self.caller.scope),
        }
    }

    pub(crate) fn decode(request: &Field<'_>) -> Result<Self, ApiError> {
        refuse_near_misses(request)?;

        let mut routing = Self {
            model: request.optional("model", Field::string)?.map(str::to_owned),
            cache_salt: request.string_or_empty("cache_salt")?,
            ..Self::default()
        };
        if routing.cache_salt.len() > MAX_SALT_BYTES {
            let message = format!("`cache_salt` may have {MAX_SALT_BYTES} bytes at most.");
            return Err(ApiError::invalid("cache_salt", message));
        }

        if let Some(extension) = request.get("reflexd") {
            routing.read_extension(&extension)?;
        }
        Ok(routing)
    }

    fn read_extension(&mut self, extension: &Field<'_>) -> Result<(), ApiError> {
        for (name, field) in extension.members()? {
            if field.value.is_null() {
                continue;
            }
            match name {
                "policy" => self.policy = Some(decode_policy(&field)?),
                "threshold" => {
                    // `number` checks the range, but would round the value to an `f32`.
                    field.number(0.0..=1.0)?;
                    self.threshold = field.value.as_f64();
                }
                "max_loss" => self.max_loss = Some(decode_max_loss(&field)?),
                "run" => self.names.run = Some(decode_name(&field)?),
                "task" => self.names.task = Some(decode_name(&field)?),
                "playbook" => self.names.playbook = Some(decode_name(&field)?),
                "recall" => self.recall = Some(field.boolean()?),
                // To ignore a mistyped `policy` could send private text upstream.
                _ => {
                    return Err(field.error(
                        "is unknown; `reflexd` takes `policy`, `max_loss`, `threshold`, `run`, \
                         `task`, `playbook` and `recall`",
                    ));
                }
            }
        }
        Ok(())
    }
}

fn decode_policy(field: &Field<'_>) -> Result<Policy, ApiError> {
    let name = field.string()?;
    name.parse().map_err(|problem| field.error(problem))
}

fn decode_max_loss(field: &Field<'_>) -> Result<f64, ApiError> {
    match field.value.as_f64() {
        Some(max_loss) if MAX_LOSS_RANGE.contains(&max_loss) => Ok(max_loss),
        _ => Err(field.error("must be a number from 0.001 to 0.5")),
    }
}
