//! Finds out who sent a request, and whether they may use its route.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::Caller;
use tracing::{info, warn};

use crate::browser::BrowserGuard;
use crate::keys::Keys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Anyone,
    KeyHolders,
    Operators,
}

/// What a route asks of its callers.
#[derive(Clone, Copy)]
pub struct RouteRules {
    pub audience: Audience,
    /// Whether a POST to it counts against a key's rate limit.
    pub is_metered: bool,
}

pub struct Admission {
    /// A caller who is refused is still named where that is possible, for the log.
    pub caller: Arc<Caller>,
    pub refusal: Option<ApiError>,
}

pub struct Access {
    keys: Keys,
    guard: BrowserGuard,
    is_on_loopback: bool,
}

/// Claude Code may send both headers, with a key in only one.
fn sent_keys(headers: &HeaderMap) -> Vec<&[u8]> {
    let mut keys = Vec::new();
    if let Some(value) = headers.get(AUTHORIZATION)
        && let Some(last_word) = value.as_bytes().split(|&byte| byte == b' ').next_back()
    {
        keys.push(last_word);
    }
    if let Some(value) = headers.get("x-api-key") {
        keys.push(value.as_bytes());
    }
    keys
}

fn unauthenticated(sent: &[&[u8]]) -> ApiError {
    let message = if sent.is_empty() {
        "This server needs an API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
    } else {
        "This server does not know that API key."
    };
    ApiError {
        code: Some("invalid_api_key"),
        ..ApiError::new(ErrorKind::Unauthenticated, message)
    }
}

impl Access {
    /// `hosts` are the names by which the server may be reached without keys.
    pub fn new<'a>(
        keys: Keys,
        hosts: impl Iterator<Item = &'a str>,
        is_on_loopback: bool,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            keys,
            guard: BrowserGuard::new(hosts)?,
            is_on_loopback,
        })
    }

    pub fn announce(&self) {
        if !self.keys.is_empty() {
            info!(
                "requests need one of the keys named {}",
                self.keys.names().join(", ")
            );
        } else if !self.is_on_loopback {
            warn!(
                "no key is set, so anyone who can reach this port can use the model \
                 and spend the budget"
            );
        }
    }

    /// Whether all requests are taken to be one person's. Behind a key there may be a whole team.
    pub fn is_personal(&self) -> bool {
        self.keys.is_empty() && self.is_on_loopback
    }

    pub fn is_open_to_strangers(&self) -> bool {
        self.keys.is_empty() && !self.is_on_loopback
    }

    /// Whether a caller may read the questions that were asked under a key's name. Without keys,
    /// all callers have the same empty name.
    pub fn may_quote(&self, caller: &Caller, key: &str) -> bool {
        caller.name == key && !self.is_open_to_strangers()
    }

    pub fn admit(&self, request: &Request, rules: RouteRules) -> Admission {
        if rules.audience == Audience::Anyone {
            return Admission {
                caller: Arc::default(),
                refusal: None,
            };
        }
        let sent = sent_keys(request.headers());
        if self.keys.is_empty() {
            return Admission {
                caller: self.keys.caller(sent.first().copied()).unwrap_or_default(),
                refusal: self.guard.check(request).err(),
            };
        }
        let Some(key) = sent.iter().find_map(|sent| self.keys.find(sent)) else {
            return Admission {
                caller: Arc::default(),
                refusal: Some(unauthenticated(&sent)),
            };
        };

        let refusal = if rules.audience == Audience::Operators && !key.caller.is_operator {
            let message = "This route needs an operator's key, which --operator-key sets.";
            Some(ApiError::new(ErrorKind::Forbidden, message))
        } else if rules.is_metered && request.method() == Method::POST {
            key.count_request().err()
        } else {
            None
        };
        Admission {
            caller: Arc::clone(&key.caller),
            refusal,
        }
    }
}
