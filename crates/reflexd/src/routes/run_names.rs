//! The names of a run, its task and its playbook outside a request's body: in headers, or in a
//! prefix of the path such as `/tasks/TASK/runs/RUN`. A harness needs only a base URL to send that.

use std::convert::Infallible;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::RunNames;

pub(super) const RUN_HEADER: HeaderName = HeaderName::from_static("x-reflexd-run");
const TASK_HEADER: HeaderName = HeaderName::from_static("x-reflexd-task");
const PLAYBOOK_HEADER: HeaderName = HeaderName::from_static("x-reflexd-playbook");

/// A header's value loses the spaces at its ends.
const ESCAPED_IN_HEADERS: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

/// The names of a prefix, as they were written.
#[derive(Clone, Default)]
struct Prefix {
    run: Option<String>,
    task: Option<String>,
    playbook: Option<String>,
}

/// Takes the prefix off before the request is routed. So every route works under one, with its own
/// rules, and no name gets into a log or a label.
pub(super) async fn strip_prefix(mut request: Request) -> Request {
    let mut prefix = Prefix::default();
    let mut path = request.uri().path();
    while let Some((folder, rest)) = path.strip_prefix('/').and_then(|it| it.split_once('/')) {
        let name = match folder {
            "runs" => &mut prefix.run,
            "tasks" => &mut prefix.task,
            "playbooks" => &mut prefix.playbook,
            _ => break,
        };
        if name.is_some() {
            break;
        }
        let (segment, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        *name = Some(segment.to_owned());
        path = after;
    }

    let has_prefix = path != request.uri().path();
    if has_prefix && let Some(uri) = with_path(request.uri(), path) {
        *request.uri_mut() = uri;
        request.extensions_mut().insert(prefix);
    }
    request
}

fn with_path(uri: &Uri, path: &str) -> Option<Uri> {
    let path = if path.is_empty() { "/" } else { path };
    let target = match uri.query() {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    };
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(target.parse().ok()?);
    Uri::from_parts(parts).ok()
}

/// A header overrides the prefix. Only the route knows the shape of its errors, so this keeps one
/// until the names are used.
pub(super) struct OuterNames(pub(super) Result<RunNames, ApiError>);

impl<S: Send + Sync> FromRequestParts<S> for OuterNames {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(outer_names(parts)))
    }
}

fn outer_names(parts: &Parts) -> Result<RunNames, ApiError> {
    let prefix: Prefix = parts.extensions.get().cloned().unwrap_or_default();
    let name = |header: HeaderName, in_prefix: Option<String>, what: &str| {
        let decoded = match (parts.headers.get(&header), in_prefix) {
            (Some(value), _) => decode(value.as_bytes(), &format!("The header {header}")),
            (None, Some(name)) => decode(name.as_bytes(), &format!("The {what} in the URL")),
            (None, None) => return Ok(None),
        };
        decoded.map(Some)
    };
    Ok(RunNames {
        run: name(RUN_HEADER, prefix.run, "run")?,
        task: name(TASK_HEADER, prefix.task, "task")?,
        playbook: name(PLAYBOOK_HEADER, prefix.playbook, "playbook")?,
    })
}

fn decode(encoded: &[u8], place: &str) -> Result<String, ApiError> {
    let refuse = |problem: &str| ApiError::new(ErrorKind::Invalid, format!("{place} {problem}."));
    let name = percent_decode(encoded).decode_utf8();
    let name = name.map_err(|_| refuse("must be UTF-8"))?;
    RunNames::check(&name).map_err(|problem| refuse(&problem))?;
    Ok(name.into_owned())
}

pub(super) fn header_value(run: &str) -> Option<HeaderValue> {
    let encoded = utf8_percent_encode(run, ESCAPED_IN_HEADERS).to_string();
    encoded.try_into().ok()
}
