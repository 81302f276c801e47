//! Finds out whether reflexd listens at an address, and which models it serves.

use std::error::Error;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;
use std::{fmt, io, iter};

use anyhow::{Context, anyhow, bail, ensure};
use reflexd_chat::LOCAL;
use reflexd_hub::presets;
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::log::note;

const PROMPT_ANSWER: Duration = Duration::from_secs(2);

/// A server takes connections while it loads its model, and answers them afterwards.
const LOADING_LIMIT: Duration = Duration::from_secs(120);

/// A stranger's answer may have no end.
const MAX_BODY_BYTES: usize = 1 << 20;

/// How reflexd's refusal of a request without a key begins.
const KEY_DEMAND: &str = "This server needs an API key, as `Authorization: Bearer KEY`";

/// A server's base URL, without `/v1`.
#[derive(Clone)]
pub(crate) struct Endpoint(Url);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Short,
    Long,
}

#[derive(Deserialize)]
pub(crate) struct ServedModels {
    data: Vec<ServedModel>,
}

#[derive(Deserialize)]
struct ServedModel {
    id: String,
    owned_by: String,
    max_model_len: Option<usize>,
}

impl Endpoint {
    pub(crate) fn parse(text: &str) -> anyhow::Result<Self> {
        let base = text.trim_end_matches('/').trim_end_matches("/v1");
        let url = Url::parse(base).ok().filter(|url| {
            let has_login = !url.username().is_empty() || url.password().is_some();
            let has_tail = url.query().is_some() || url.fragment().is_some();
            matches!(url.scheme(), "http" | "https") && !has_login && !has_tail
        });
        // It may hold a password, so the error does not quote it.
        let url =
            url.context("--url must be like http://127.0.0.1:8080, with no login or query")?;
        Ok(Self(url))
    }

    /// A server that listens on every address is reached over loopback.
    pub(crate) fn at(host: &str, port: u16) -> anyhow::Result<Self> {
        let host = match host.parse() {
            Ok(IpAddr::V4(address)) if address.is_unspecified() => "127.0.0.1".to_owned(),
            Ok(IpAddr::V6(address)) if address.is_unspecified() => "[::1]".to_owned(),
            Ok(IpAddr::V6(address)) => format!("[{address}]"),
            _ => host.to_owned(),
        };
        let endpoint = Self::parse(&format!("http://{host}:{port}"));
        endpoint.map_err(|_| anyhow!("--host {host:?} is neither an address nor a host name"))
    }

    /// Returns the host if it is this machine, which no proxy must stand before.
    pub(crate) fn loopback_host(&self) -> Option<&str> {
        let host = self.0.host_str()?.trim_matches(['[', ']']);
        let is_loopback = host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        (is_loopback || host == "localhost").then_some(host)
    }

    /// Returns the host and the port, unless the URL can only be a proxy's.
    pub(crate) fn direct_address(&self) -> Option<(&str, u16)> {
        let host = self.0.host_str()?.trim_matches(['[', ']']);
        let port = self.0.port_or_known_default()?;
        let is_direct = self.0.scheme() == "http" && self.0.path() == "/";
        is_direct.then_some((host, port))
    }

    /// Returns `None` if nothing listens here.
    pub(crate) async fn models(
        &self,
        key: Option<&str>,
        patience: Patience,
    ) -> anyhow::Result<Option<ServedModels>> {
        if self.0.port() == Some(0) {
            return Ok(None);
        }
        let mut search = pin!(self.ask_for_models(key));
        let mut outcome = timeout(PROMPT_ANSWER, &mut search).await;
        if outcome.is_err() && patience == Patience::Long {
            note(&format!(
                "Waiting for {self}, which may be loading a model."
            ));
            outcome = timeout(LOADING_LIMIT, search).await;
        }
        outcome.map_err(|_| {
            anyhow!(
                "{self} does not answer; if reflexd is loading there, wait until it is ready, \
                 and otherwise choose another --port"
            )
        })?
    }

    pub(crate) fn client(&self) -> reqwest::Result<Client> {
        let mut client = Client::builder().redirect(Policy::none());
        if self.loopback_host().is_some() {
            client = client.no_proxy();
        }
        client.build()
    }

    /// The key is sent only once the server has asked for one in reflexd's own words.
    async fn ask_for_models(&self, key: Option<&str>) -> anyhow::Result<Option<ServedModels>> {
        let client = self.client()?;
        let request = || client.get(format!("{self}/v1/models"));

        let (mut status, mut body) = match answer_to(request()).await {
            Ok(answer) => answer,
            Err(error) if is_refused(&error) => return Ok(None),
            Err(error) if error.is_connect() => {
                return Err(error).with_context(|| format!("cannot reach {self}"));
            }
            Err(_) => return Err(self.stranger("it does not speak HTTP")),
        };
        let message = body["error"]["message"].as_str().unwrap_or_default();
        if status == StatusCode::UNAUTHORIZED && message.starts_with(KEY_DEMAND) {
            let Some(key) = key else {
                bail!("the server at {self} needs a key; set REFLEXD_API_KEY, or give --config");
            };
            let answer = answer_to(request().bearer_auth(key)).await;
            (status, body) = answer.with_context(|| format!("cannot send the key to {self}"))?;
            ensure!(
                status != StatusCode::UNAUTHORIZED,
                "the server at {self} does not know that key; check REFLEXD_API_KEY and --config"
            );
        }

        match ServedModels::deserialize(&body) {
            Ok(models) if models.data.iter().any(|model| model.owned_by == "reflexd") => {
                Ok(Some(models))
            }
            _ => {
                let message = body["error"]["message"].as_str().unwrap_or_default();
                let answer = format!("/v1/models gave {status} {message:.200}");
                Err(self.stranger(answer.trim_end()))
            }
        }
    }

    fn stranger(&self, evidence: &str) -> anyhow::Error {
        anyhow!(
            "what listens at {self} does not answer as reflexd ({evidence}); \
             choose another --port, or give the server's --url"
        )
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

impl ServedModels {
    /// Returns the server's name for the model that the user has asked for, and its context.
    pub(crate) fn choose(
        &self,
        asked: Option<&str>,
        endpoint: &Endpoint,
    ) -> anyhow::Result<(String, usize)> {
        let model = match asked {
            None => self.data.first(),
            Some(name) => self.named(name).or_else(|| self.same_as(name)),
        };
        let Some(model) = model else {
            let names: Vec<&str> = self.data.iter().map(|model| &*model.id).collect();
            bail!(
                "the server at {endpoint} does not serve {}, but {}; \
                 name one of those, or give another --port to start a second server",
                asked.unwrap_or_default(),
                names.join(", ")
            );
        };
        // An upstream's context is not known, and the local model's is safe for `auto`.
        let local_context = self.named(LOCAL).and_then(|local| local.max_model_len);
        let context = model.max_model_len.or(local_context);
        let context = context.with_context(|| format!("{endpoint} gives no context size"))?;
        Ok((model.id.clone(), context))
    }

    fn named(&self, name: &str) -> Option<&ServedModel> {
        self.data.iter().find(|model| model.id == name)
    }

    /// A preset is the same model as the hub id that it stands for.
    fn same_as(&self, name: &str) -> Option<&ServedModel> {
        let hub_id = |name: &str| presets::resolve(name).unwrap_or_else(|| name.to_owned());
        let wanted = hub_id(name);
        self.data.iter().find(|model| hub_id(&model.id) == wanted)
    }
}

/// A body that is not JSON, or is too long, counts as null.
async fn answer_to(request: RequestBuilder) -> reqwest::Result<(StatusCode, Value)> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        body.extend(chunk);
    }
    let body = serde_json::from_slice(&body).unwrap_or_default();
    Ok((response.status(), body))
}

fn is_refused(error: &reqwest::Error) -> bool {
    iter::successors(error.source(), |&cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}
