//! Keeps web pages from using a server that has no keys. Any page can make its visitor's browser send to localhost.

use std::net::IpAddr;

use anyhow::ensure;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::HeaderName;
use axum::http::header::{CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use reflexd_chat::{ApiError, ErrorKind};

use super::body::header_text;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

pub(crate) struct BrowserGuard {
    names: Vec<String>,
}

impl BrowserGuard {
    pub(crate) fn new<'a>(names: impl Iterator<Item = &'a str>) -> anyhow::Result<Self> {
        let names: Vec<String> = names
            .filter(|name| !is_an_address(name))
            .map(str::to_ascii_lowercase)
            .collect();
        for name in &names {
            let is_bare = !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            ensure!(
                is_bare,
                "{name:?} is not a host's name, like gpu.example.com; check --host and --allowed-host"
            );
        }
        Ok(Self { names })
    }

    pub(crate) fn check(&self, request: &Request) -> Result<(), ApiError> {
        let [host, origin, site, content_type] = [HOST, ORIGIN, FETCH_SITE, CONTENT_TYPE]
            .map(|name| header_text(request.headers(), name));
        // A page can point its own name at this machine, and would then count as the same origin.
        if !host.is_empty()
            && !host
                .parse()
                .is_ok_and(|host: Authority| self.knows(host.host()))
        {
            let message = "This server has no API key, so it answers only to localhost and to addresses. \
                           Start it with --allowed-host for the name in this request's Host header, or with --api-key.";
            return Err(ApiError::new(ErrorKind::Forbidden, message));
        }
        // A proxy may have changed the Host, and the browser's own word holds then too.
        let is_own = site == "same-origin"
            || origin.is_empty()
            || origin.split_once("://").is_some_and(|(_, of)| of == host);
        if !is_own || matches!(site.as_str(), "cross-site" | "same-site") {
            return Err(ApiError::new(
                ErrorKind::Forbidden,
                "This server has no API key, so it refuses requests from other web pages.",
            ));
        }
        // A page may send a form or plain text without asking first. A multipart body is refused later, with a reason.
        let is_declared = ["application/json", "multipart/"]
            .iter()
            .any(|kind| content_type.starts_with(kind));
        if !is_declared && !request.body().is_end_stream() {
            return Err(ApiError::new(
                ErrorKind::UnsupportedMedia,
                "The request needs the header `Content-Type: application/json`.",
            ));
        }
        Ok(())
    }

    fn knows(&self, host: &str) -> bool {
        is_an_address(host) || host == "localhost" || self.names.iter().any(|name| name == host)
    }
}

fn is_an_address(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
