//! The member `reflexd`: what a request asks of the cascade, and what a reply says of its route.

use std::str::FromStr;

use reflexd_chat::Route;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::field::Field;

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
}

impl Wishes {
    pub(crate) fn decode(request: &Field<'_>) -> Result<Self, ApiError> {
        let mut wishes =
            Self { model: request.optional("model", Field::string)?.map(str::to_owned), ..Self::default() };
        let Some(own) = request.get("reflexd") else { return Ok(wishes) };
        for (name, field) in own.members()?.filter(|(_, field)| !field.value.is_null()) {
            match name {
                "policy" => wishes.policy = Some(field.string()?.parse().map_err(|problem| field.error(problem))?),
                "threshold" => wishes.threshold = field.number(0.0..=1.0).map(|_| field.value.as_f64())?,
                // To pass over a mistyped `policy` could send private text upstream.
                _ => return Err(field.error("is unknown; `reflexd` takes `policy` and `threshold`")),
            }
        }
        Ok(wishes)
    }
}

pub(crate) fn route_body(route: &Route) -> Value {
    let mut body = json!({
        "id": route.id, "tier": route.tier, "reason": route.reason.name(), "probability": route.probability,
        "label_mass": route.label_mass, "cost_usd": route.cost_usd, "degraded": route.degraded.is_some(),
    });
    if let Some(cause) = &route.degraded {
        body["cause"] = cause.as_str().into();
    }
    body
}

pub(crate) fn with_route(mut object: Value, route: Option<&Route>) -> Value {
    if let Some(route) = route {
        object["reflexd"] = route_body(route);
    }
    object
}
