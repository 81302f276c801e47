//! The member `reflexd`: what a request asks of the cascade, and what a reply says of its route and its cache.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use reflexd_chat::{ApiError, CacheReport, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cache_report::cache_body;
use crate::field::Field;
use crate::{Caller, spelling};

/// A smaller budget would need a larger sample than is kept.
pub const MAX_LOSSES: RangeInclusive<f64> = 0.001..=0.5;

const MAX_SALT_BYTES: usize = 1024;

/// How readily answers go to an upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Nothing leaves the machine.
    Local,
    Fast,
    Balanced,
    Quality,
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "local" => Ok(Self::Local),
            "fast" => Ok(Self::Fast),
            "balanced" => Ok(Self::Balanced),
            "quality" => Ok(Self::Quality),
            _ => Err("must be local, fast, balanced or quality"),
        }
    }
}

/// Who a request would like its answer from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wishes {
    pub model: Option<String>,
    pub policy: Option<Policy>,
    pub threshold: Option<f64>,
    pub max_loss: Option<f64>,
    /// It is not in the body.
    pub caller: Arc<Caller>,
    pub cache_salt: String,
}

impl Wishes {
    /// Requests share cached tokens only if this is the same. No scope has a line break, so no salt can reach another's.
    pub fn cache_scope(&self) -> String {
        match self.cache_salt.as_str() {
            "" => self.caller.scope.clone(),
            salt => format!("{}\n{salt}", self.caller.scope),
        }
    }

    pub(crate) fn decode(request: &Field<'_>) -> Result<Self, ApiError> {
        spelling::refuse_near_misses(request)?;
        let text = |name| request.optional(name, |field| field.string().map(str::to_owned));
        let mut wishes = Self {
            model: text("model")?,
            cache_salt: text("cache_salt")?.unwrap_or_default(),
            ..Self::default()
        };
        if wishes.cache_salt.len() > MAX_SALT_BYTES {
            return Err(ApiError::invalid(
                "cache_salt",
                format!("`cache_salt` may have {MAX_SALT_BYTES} bytes at most."),
            ));
        }
        let Some(own) = request.get("reflexd") else {
            return Ok(wishes);
        };
        for (name, field) in own.members()?.filter(|(_, field)| !field.value.is_null()) {
            match name {
                "policy" => {
                    wishes.policy = Some(
                        field
                            .string()?
                            .parse()
                            .map_err(|problem| field.error(problem))?,
                    )
                }
                "threshold" => {
                    wishes.threshold = field.number(0.0..=1.0).map(|_| field.value.as_f64())?
                }
                "max_loss" => {
                    let max_loss = field
                        .value
                        .as_f64()
                        .filter(|share| MAX_LOSSES.contains(share));
                    wishes.max_loss = Some(
                        max_loss
                            .ok_or_else(|| field.error("must be a number from 0.001 to 0.5"))?,
                    );
                }
                // To pass over a mistyped `policy` could send private text upstream.
                _ => {
                    return Err(field.error(
                        "is unknown; `reflexd` takes `policy`, `max_loss` and `threshold`",
                    ));
                }
            }
        }
        Ok(wishes)
    }
}

fn route_body(route: &Route) -> Value {
    let mut body = json!({
        "id": route.id, "tier": route.tier, "reason": route.reason.name(), "probability": route.probability,
        "threshold": route.threshold, "certified": route.is_certified(),
        "label_mass": route.label_mass, "cost_usd": route.cost_usd, "degraded": route.degraded.is_some(),
    });
    if let Some(cause) = &route.degraded {
        body["cause"] = cause.as_str().into();
    }
    body
}

pub(crate) fn own_member(route: Option<&Route>, cache: Option<&CacheReport>) -> Option<Value> {
    let mut member = route.map(route_body);
    if let Some(cache) = cache {
        member.get_or_insert_default()["cache"] = cache_body(cache);
    }
    member
}

pub(crate) fn with_route(mut object: Value, route: &Route) -> Value {
    object["reflexd"] = route_body(route);
    object
}
