//! Sends requests to the server that is measured, and times what comes back.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use futures_util::TryStreamExt;
use reflexd_chat::LOCAL;
use reflexd_wire::upstream::complaint;
use reqwest::redirect::Policy;
use reqwest::{Method, Response, StatusCode, Url};
use serde_json::{Value, json};
use sse_stream::SseByteStream;

use super::costs::Tokens;
use super::report::ServerFacts;

const KEY_VARIABLE: &str = "REFLEXD_BENCH_API_KEY";
const COMPLAINT_CHARACTERS: usize = 300;

/// The model name under which a cascade chooses who answers.
pub(super) const AUTO: &str = "auto";

pub(super) const CHAT: &str = "chat/completions";
pub(super) const COMPLETIONS: &str = "completions";

/// Why a request failed.
pub(super) type Fault = String;

pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    key: Option<String>,
    pub(super) model: String,
    /// What it lists.
    models: Value,
    fingerprint: OnceLock<String>,
}

/// One streamed reply. Times count from when the request was sent.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) text: String,
    /// Of each event that had output.
    arrivals: Vec<Duration>,
    pub(super) duration: Duration,
    pub(super) tokens: Tokens,
    /// Whether it has fewer tokens than were asked for.
    pub(super) is_short: bool,
    /// What a cascade says that it paid upstream.
    pub(super) fee_usd: Option<f64>,
}

impl Exchange {
    /// A reply with no text at all had its first token by its end.
    pub(super) fn first_token(&self) -> Duration {
        self.arrivals.first().copied().unwrap_or(self.duration)
    }

    /// Unlike the gaps, this does not depend on how tokens are grouped into events.
    pub(super) fn time_per_token(&self) -> Option<Duration> {
        (self.duration - self.first_token())
            .checked_div(self.tokens.output.saturating_sub(1).try_into().ok()?)
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.arrivals.windows(2).map(|pair| pair[1] - pair[0])
    }
}

/// With `/v1` if it has no path, and with the slash that joining needs.
pub(super) fn base_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or("it must start with http:// or https://")?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err("it may have neither a user nor a query; a key goes in REFLEXD_BENCH_API_KEY");
    }
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(&format!("{}/", if path.is_empty() { "/v1" } else { &path }));
    Ok(url)
}

fn root_cause(error: &dyn std::error::Error) -> Fault {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// A server's words must not steer the terminal, or fill it.
fn quoted(text: &str) -> String {
    text.trim()
        .chars()
        .take(COMPLAINT_CHARACTERS)
        .collect::<String>()
        .replace(char::is_control, " ")
}

async fn accepted(response: Response) -> Result<Response, Fault> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.text().await.unwrap_or_default();
    let said = serde_json::from_str(&body).map_or_else(|_| body.clone(), |body| complaint(&body));
    let hint = if status == StatusCode::UNAUTHORIZED {
        format!("; set {KEY_VARIABLE}")
    } else {
        String::new()
    };
    Err(format!(
        "status {}: {}{hint}",
        status.as_u16(),
        quoted(&said)
    ))
}

fn without_error(body: Value) -> Result<Value, Fault> {
    if body["error"].is_null() {
        Ok(body)
    } else {
        Err(quoted(&complaint(&body)))
    }
}

/// The fee in a reply's `reflexd`. One that is stated as unknown is NaN, which makes every sum of it unknown too.
pub(super) fn stated_fee(route: &Value) -> Option<f64> {
    route
        .get("cost_usd")
        .map(|fee| fee.as_f64().unwrap_or(f64::NAN))
}

impl Client {
    pub(super) async fn connect(
        base: Url,
        model: Option<&str>,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        // A redirect would take the key to a host that nobody named.
        let mut http = reqwest::Client::builder()
            .timeout(timeout)
            .redirect(Policy::none());
        let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost"
            || host
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_loopback())
        {
            http = http.no_proxy();
        }
        let key = std::env::var(KEY_VARIABLE)
            .ok()
            .filter(|key| !key.is_empty());
        let (models, fingerprint) = Default::default();
        let client = Self {
            http: http.build()?,
            base,
            key,
            model: String::new(),
            models,
            fingerprint,
        };

        let response = client.send(Method::GET, "models", String::new()).await;
        let response =
            response.map_err(|cause| anyhow!("cannot reach {}: {cause}", client.base))?;
        let list: Value = match accepted(response).await {
            Ok(response) => response.json().await.unwrap_or_default(),
            Err(_) if model.is_some() => Value::Null,
            Err(cause) => {
                return Err(anyhow!(
                    "{}models answered {cause}; check --url, or give --model-name",
                    client.base
                ));
            }
        };
        let model = model
            .or(list["data"][0]["id"].as_str())
            .context("the server lists no model; give --model-name")?;
        Ok(Self {
            model: model.to_owned(),
            models: list,
            ..client
        })
    }

    /// A cascade would take an unknown name for `auto`.
    pub(super) fn is_an_upstream(&self, name: &str) -> bool {
        let mut deciders = self.models["models"].as_array().into_iter().flatten();
        deciders.any(|decider| decider["name"] == name) && ![AUTO, LOCAL].contains(&name)
    }

    pub(super) fn facts(&self) -> ServerFacts {
        let owner = self.models["data"][0]["owned_by"].as_str().map(quoted);
        let names: Vec<&str> = owner
            .iter()
            .chain(self.fingerprint.get())
            .map(String::as_str)
            .collect();
        let software = if names.is_empty() {
            self.base.authority().to_owned()
        } else {
            names.join(" ")
        };
        ServerFacts {
            url: Some(self.base.to_string()),
            software,
            model: self.model.clone(),
            settings: None,
        }
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Response, Fault> {
        let mut request = self.http.request(method, format!("{}{path}", self.base));
        if !body.is_empty() {
            request = request
                .header("content-type", "application/json")
                .body(body);
        }
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        request.send().await.map_err(|error| root_cause(&error))
    }

    pub(super) async fn has_route(&self, path: &str) -> Result<bool, Fault> {
        let status = self.send(Method::POST, path, "{}".into()).await?.status();
        Ok(!matches!(
            status,
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED
        ))
    }

    pub(super) async fn post(&self, path: &str, body: String) -> Result<Value, Fault> {
        let response = accepted(self.send(Method::POST, path, body).await?).await?;
        without_error(response.json().await.map_err(|error| root_cause(&error))?)
    }

    /// Asks greedily for `length` tokens: at most that many if `may_end`, and otherwise exactly.
    pub(super) async fn stream(
        &self,
        path: &str,
        mut body: Value,
        length: usize,
        may_end: bool,
    ) -> Result<Exchange, Fault> {
        let fixed = [
            ("model", json!(self.model)),
            ("max_tokens", json!(length)),
            ("temperature", json!(0)),
            ("stream", json!(true)),
            ("stream_options", json!({"include_usage": true})),
        ];
        for (name, value) in fixed
            .into_iter()
            .chain((!may_end).then(|| ("ignore_eos", json!(true))))
        {
            body[name] = value;
        }
        let (body, start) = (body.to_string(), Instant::now());
        let response = accepted(self.send(Method::POST, path, body).await?).await?;
        let mut events = std::pin::pin!(SseByteStream::new(response.bytes_stream()));
        let (mut exchange, mut tokens) = (Exchange::default(), None);
        while let Some(event) = events
            .try_next()
            .await
            .map_err(|error| format!("the stream broke: {}", root_cause(&error)))?
        {
            let now = start.elapsed();
            let Some(data) = event
                .data
                .filter(|data| !matches!(data.trim(), "" | "[DONE]"))
            else {
                continue;
            };
            let chunk =
                without_error(serde_json::from_str(&data).map_err(|_| "an event was not JSON")?)?;
            let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
            let text = choice["text"]
                .as_str()
                .or(delta["content"].as_str())
                .unwrap_or_default();
            let has = |name: &str| {
                delta[name].as_str().is_some_and(|text| !text.is_empty())
                    || !delta[name][0].is_null()
            };
            if !text.is_empty()
                || ["reasoning_content", "reasoning", "tool_calls"]
                    .into_iter()
                    .any(has)
            {
                exchange.arrivals.push(now);
            }
            exchange.text += text;
            exchange.fee_usd = stated_fee(&chunk["reflexd"]).or(exchange.fee_usd);
            tokens = Tokens::of_usage(&chunk["usage"]).or(tokens);
            if let Some(fingerprint) = chunk["system_fingerprint"].as_str() {
                self.fingerprint.get_or_init(|| quoted(fingerprint));
            }
        }
        let tokens = tokens.ok_or("the reply was not a stream that ends with its usage")?;
        Ok(Exchange {
            duration: start.elapsed(),
            tokens,
            is_short: tokens.output < length as u64,
            ..exchange
        })
    }
}
