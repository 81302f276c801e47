//! Who sent a request, and whether they may.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::Caller;
use tracing::{info, warn};

use super::browser::BrowserGuard;
use crate::keys::Keys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Anyone,
    KeyHolders,
    Operators,
}

pub struct Access {
    keys: Keys,
    guard: BrowserGuard,
    is_on_loopback: bool,
}

/// Claude Code may send both headers, with a key in only one.
fn sent_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.as_bytes().split(|&byte| byte == b' ').next_back());
    bearer
        .into_iter()
        .chain(headers.get("x-api-key").map(|value| value.as_bytes()))
}

impl Access {
    /// `hosts` are the names by which it may be reached without keys.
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
                "no key is set, so anyone who can reach this port can use the model and spend the budget"
            );
        }
    }

    /// Whether all requests are taken to be one person's. Behind a key there may be a whole team.
    pub fn is_personal(&self) -> bool {
        self.keys.is_empty() && self.is_on_loopback
    }

    /// Whether a caller may read the questions that were asked under a key's name. Without keys all have the same, empty one.
    pub fn may_quote(&self, caller: &Caller, key: &str) -> bool {
        caller.name == key && (!self.keys.is_empty() || self.is_on_loopback)
    }

    /// A caller who is refused is still named, for the log.
    pub fn admit(
        &self,
        request: &Request,
        audience: Audience,
        is_metered: bool,
    ) -> (Arc<Caller>, Result<(), ApiError>) {
        let mut sent = sent_keys(request.headers()).peekable();
        if audience == Audience::Anyone {
            return (Arc::default(), Ok(()));
        } else if self.keys.is_empty() {
            return (
                self.keys.caller(sent.next()).unwrap_or_default(),
                self.guard.check(request),
            );
        }
        let message = match sent.peek() {
            Some(_) => "This server does not know that API key.",
            None => {
                "This server needs an API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            }
        };
        let Some(key) = sent.find_map(|sent| self.keys.find(sent)) else {
            return (
                Arc::default(),
                Err(ApiError {
                    code: Some("invalid_api_key"),
                    ..ApiError::new(ErrorKind::Unauthenticated, message)
                }),
            );
        };
        let outcome = if audience == Audience::Operators && !key.caller.is_operator {
            Err(ApiError::new(
                ErrorKind::Forbidden,
                "This route needs an operator's key, which --operator-key sets.",
            ))
        } else if request.method() == Method::POST && is_metered {
            key.count_request()
        } else {
            Ok(())
        };
        (Arc::clone(&key.caller), outcome)
    }
}
