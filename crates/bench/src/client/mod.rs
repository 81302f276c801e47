//! Sends requests to the server that is measured.

pub(crate) mod errors;
pub(crate) mod stream;

use std::net::IpAddr;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use reflexd_chat::{AUTO, LOCAL};
use reqwest::redirect::Policy;
use reqwest::{Method, Response, StatusCode, Url};
use serde_json::{Value, json};

use self::errors::{RequestError, check_body, check_status, root_cause, sanitized};
use self::stream::Reply;
use crate::report::ServerInfo;

const KEY_VARIABLE: &str = "REFLEXD_BENCH_API_KEY";

pub(crate) const CHAT: &str = "chat/completions";
pub(crate) const COMPLETIONS: &str = "completions";

/// Tokens that are neither special nor lone bytes in the usual vocabularies. Random prompts are
/// made of these when the server's vocabulary is unknown.
pub(crate) const PLAIN_TOKENS: Range<u32> = 300..400;

/// How many tokens a reply is asked to have.
#[derive(Clone, Copy)]
pub(crate) enum Length {
    /// The server is told to ignore the model's end token.
    Exactly(usize),
    AtMost(usize),
}

pub(crate) struct Client {
    http: reqwest::Client,
    base: Url,
    key: Option<String>,
    pub(crate) model: String,
    /// The server's answer to `GET models`, or null if it gave none.
    model_list: Value,
    /// The first `system_fingerprint` that a reply had.
    fingerprint: OnceLock<String>,
}

/// Parses `--url`. The result has `/v1` if the text had no path, and always ends in a slash, so
/// that a route can be appended.
pub(crate) fn base_url(text: &str) -> Result<Url, &'static str> {
    let mut url = match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        _ => return Err("it must start with http:// or https://"),
    };
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err("it may have neither a user nor a query; a key goes in REFLEXD_BENCH_API_KEY");
    }

    let path = match url.path().trim_end_matches('/') {
        "" => "/v1/".to_owned(),
        path => format!("{path}/"),
    };
    url.set_path(&path);
    Ok(url)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    match host.parse::<IpAddr>() {
        Ok(address) => address.is_loopback(),
        Err(_) => host == "localhost",
    }
}

fn http_client(base: &Url, timeout: Duration) -> reqwest::Result<reqwest::Client> {
    // A redirect would take the key to a host that nobody named.
    let mut builder = reqwest::Client::builder()
        .timeout(timeout)
        .redirect(Policy::none());
    if is_loopback(base) {
        builder = builder.no_proxy();
    }
    builder.build()
}

impl Client {
    /// Without a `model`, requests name the first that the server lists.
    pub(crate) async fn connect(
        base: Url,
        model: Option<&str>,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let key = std::env::var(KEY_VARIABLE).ok();
        let mut client = Self {
            http: http_client(&base, timeout)?,
            base,
            key: key.filter(|key| !key.is_empty()),
            model: String::new(),
            model_list: Value::Null,
            fingerprint: OnceLock::new(),
        };

        let response = client
            .send(Method::GET, "models", None)
            .await
            .map_err(|cause| anyhow!("cannot reach {}: {cause}", client.base))?;
        client.model_list = match check_status(response).await {
            Ok(response) => response.json().await.unwrap_or_default(),
            Err(_) if model.is_some() => Value::Null,
            Err(cause) => bail!(
                "{}models answered {cause}; check --url, or give --model-name",
                client.base
            ),
        };

        let first_listed = client.model_list["data"][0]["id"].as_str();
        client.model = model
            .or(first_listed)
            .context("the server lists no model; give --model-name")?
            .to_owned();
        Ok(client)
    }

    /// A cascade takes an unknown name for `auto`, so a misspelt upstream must be caught here.
    pub(crate) fn has_upstream(&self, name: &str) -> bool {
        if name == AUTO || name == LOCAL {
            return false;
        }
        let Some(models) = self.model_list["models"].as_array() else {
            return false;
        };
        models.iter().any(|model| model["name"] == name)
    }

    /// What the server has said about itself so far.
    pub(crate) fn server_info(&self) -> ServerInfo {
        let mut names = Vec::new();
        if let Some(owner) = self.model_list["data"][0]["owned_by"].as_str() {
            names.push(sanitized(owner));
        }
        if let Some(fingerprint) = self.fingerprint.get() {
            names.push(fingerprint.clone());
        }
        if names.is_empty() {
            names.push(self.base.authority().to_owned());
        }

        ServerInfo {
            url: Some(self.base.to_string()),
            software: names.join(" "),
            model: self.model.clone(),
            settings: None,
        }
    }

    async fn send(
        &self,
        method: Method,
        route: &str,
        body: Option<String>,
    ) -> Result<Response, RequestError> {
        let mut request = self.http.request(method, format!("{}{route}", self.base));
        if let Some(body) = body {
            request = request
                .header("content-type", "application/json")
                .body(body);
        }
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        request.send().await.map_err(|error| root_cause(&error))
    }

    /// Posts an empty object, which a server that has the route refuses as a bad request.
    pub(crate) async fn has_route(&self, route: &str) -> Result<bool, RequestError> {
        let response = self.send(Method::POST, route, Some("{}".into())).await?;
        let is_missing = matches!(
            response.status(),
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED
        );
        Ok(!is_missing)
    }

    pub(crate) async fn post(&self, route: &str, body: String) -> Result<Value, RequestError> {
        let response = self.send(Method::POST, route, Some(body)).await?;
        let response = check_status(response).await?;
        let reply = response.json().await.map_err(|error| root_cause(&error))?;
        check_body(&reply)?;
        Ok(reply)
    }

    /// Asks for a greedy, streamed reply to the prompt in `body`, and times it.
    pub(crate) async fn stream(
        &self,
        route: &str,
        mut body: Value,
        length: Length,
    ) -> Result<Reply, RequestError> {
        let (Length::Exactly(max_tokens) | Length::AtMost(max_tokens)) = length;
        body["model"] = json!(self.model);
        body["max_tokens"] = json!(max_tokens);
        body["temperature"] = json!(0);
        body["stream"] = json!(true);
        body["stream_options"] = json!({"include_usage": true});
        if let Length::Exactly(_) = length {
            body["ignore_eos"] = json!(true);
        }
        let body = body.to_string();

        let sent_at = Instant::now();
        let response = self.send(Method::POST, route, Some(body)).await?;
        let response = check_status(response).await?;
        stream::read(response, sent_at, max_tokens, &self.fingerprint).await
    }
}
