//! Keeps web pages from using a server that has no keys. Any page can make its visitor's browser
//! send requests to localhost.

use std::net::IpAddr;

use anyhow::ensure;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::HeaderName;
use axum::http::header::{CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use reflexd_chat::{ApiError, ErrorKind};

use crate::body::header_text;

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
                "{name:?} is not a host's name, like gpu.example.com; \
                 check --host and --allowed-host"
            );
        }
        Ok(Self { names })
    }

    pub(crate) fn check(&self, request: &Request) -> Result<(), ApiError> {
        // A page can point its own name at this machine, and would then count as the same origin.
        let host = header_text(request.headers(), HOST);
        if !host.is_empty() && !self.knows(&host) {
            let message = "This server has no API key, so it answers only to localhost and to \
                           addresses. Start it with --allowed-host for the name in this request's \
                           Host header, or with --api-key.";
            return Err(ApiError::new(ErrorKind::Forbidden, message));
        }

        if is_from_another_page(request, &host) {
            let message =
                "This server has no API key, so it refuses requests from other web pages.";
            return Err(ApiError::new(ErrorKind::Forbidden, message));
        }

        // A page may send a form or plain text without a preflight request. A multipart body is
        // let through here, to be refused later with a better reason.
        let content_type = header_text(request.headers(), CONTENT_TYPE);
        let is_declared =
            content_type.starts_with("application/json") || content_type.starts_with("multipart/");
        if !is_declared && !request.body().is_end_stream() {
            let message = "The request needs the header `Content-Type: application/json`.";
            return Err(ApiError::new(ErrorKind::UnsupportedMedia, message));
        }
        Ok(())
    }

    fn knows(&self, host_header: &str) -> bool {
        let Ok(authority) = host_header.parse::<Authority>() else {
            return false;
        };
        let host = authority.host();
        is_an_address(host) || host == "localhost" || self.names.iter().any(|name| name == host)
    }
}

fn is_an_address(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

fn is_from_another_page(request: &Request, host: &str) -> bool {
    // The browser's own word comes first, since a proxy may have changed the Host header.
    match header_text(request.headers(), FETCH_SITE).as_str() {
        "same-origin" => false,
        "cross-site" | "same-site" => true,
        _ => {
            let origin = header_text(request.headers(), ORIGIN);
            let origin_host = origin.split_once("://").map(|(_, origin_host)| origin_host);
            !origin.is_empty() && origin_host != Some(host)
        }
    }
}
