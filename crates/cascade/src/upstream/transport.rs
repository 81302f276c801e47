//! One HTTP request to an upstream, and what its status means.

use std::error::Error;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use futures_util::{Stream, StreamExt, TryStreamExt};
use reflexd_wire::upstream::{Api, complaint};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use serde_json::Value;
use sse_stream::SseByteStream;

use super::failure::{Failure, Kind};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_MIB: usize = 64;

pub(super) struct Unanswered {
    pub(super) failure: Failure,
    /// The upstream may have done the work all the same.
    pub(super) may_be_charged: bool,
}

pub(super) struct Transport {
    client: Client,
    endpoint: Url,
}

impl Transport {
    /// These headers are all that an upstream ever gets.
    pub(super) fn new(endpoint: Url, api: Option<Api>, key: Option<&str>) -> Result<Self, String> {
        let mut headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let is_anthropic = api == Some(Api::Messages);
        if is_anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        }
        if let Some(key) = key {
            let (name, scheme) = if is_anthropic {
                ("x-api-key", "")
            } else {
                (AUTHORIZATION.as_str(), "Bearer ")
            };
            let mut value =
                HeaderValue::try_from([scheme, key].concat()).map_err(|error| error.to_string())?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let mut client = Client::builder()
            .user_agent(concat!("reflexd/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .connect_timeout(CONNECT_TIMEOUT)
            // A redirect would take the key and the prompt to a host that nobody configured.
            .redirect(Policy::none());
        let host = endpoint
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']']);
        if host == "localhost"
            || host
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_loopback())
        {
            client = client.no_proxy();
        }
        Ok(Self {
            client: client.build().map_err(|error| root_cause(&error))?,
            endpoint,
        })
    }

    pub(super) async fn post(&self, body: String) -> Result<Response, Unanswered> {
        let sent = self
            .client
            .post(self.endpoint.clone())
            .body(body)
            .send()
            .await;
        let response = sent.map_err(|error| {
            let was_reached = !error.is_connect();
            let what = if was_reached {
                "broke the connection"
            } else {
                "cannot be reached"
            };
            let failure = Failure::passing(format!("{what}: {}", root_cause(&error.without_url())));
            Unanswered {
                failure,
                may_be_charged: was_reached,
            }
        })?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(Unanswered {
                failure: refusal(response).await,
                may_be_charged: false,
            })
        }
    }
}

async fn refusal(response: Response) -> Failure {
    let (status, pause) = (response.status().as_u16(), retry_after(response.headers()));
    let body = read_all(response).await.unwrap_or_default();
    let said = serde_json::from_slice(&body).map_or_else(
        |_| String::from_utf8_lossy(&body).into(),
        |body| complaint(&body),
    );
    let cause = format!(
        "answered {status}{}{}",
        if said.trim().is_empty() { "" } else { ": " },
        said.trim()
    );
    let failure = match status {
        400 | 413 | 422 => Failure::refused(cause),
        408 | 409 | 429 | 500.. => Failure::new(Kind::Passing(pause), cause),
        _ => Failure::new(Kind::Misconfigured, cause),
    };
    Failure {
        has_upstreams_words: true,
        ..failure
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let span = |name, unit: f64| {
        Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok()
    };
    let date = || {
        httpdate::parse_http_date(header(RETRY_AFTER.as_str())?)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    span("retry-after-ms", 0.001)
        .or_else(|| span(RETRY_AFTER.as_str(), 1.0))
        .or_else(date)
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn cut_off(error: &dyn Error) -> Failure {
    Failure::passing(format!("broke off its reply: {}", root_cause(error)))
}

fn bounded_body(response: Response) -> impl Stream<Item = std::io::Result<bytes::Bytes>> {
    let mut received = 0;
    response.bytes_stream().map(move |chunk| {
        let chunk =
            chunk.map_err(|error| std::io::Error::other(root_cause(&error.without_url())))?;
        received += chunk.len();
        if received <= MAX_REPLY_MIB << 20 {
            Ok(chunk)
        } else {
            Err(std::io::Error::other(format!(
                "it is over {MAX_REPLY_MIB} MiB"
            )))
        }
    })
}

async fn read_all(response: Response) -> Result<Vec<u8>, Failure> {
    bounded_body(response)
        .map_ok(Vec::from)
        .try_concat()
        .await
        .map_err(|error| cut_off(&error))
}

pub(super) async fn read_json(response: Response) -> Result<Value, Failure> {
    serde_json::from_slice(&read_all(response).await?)
        .map_err(|_| Failure::passing("sent a reply that is not JSON"))
}

/// Some servers answer in one piece, whatever they are asked.
pub(super) fn is_json(response: &Response) -> bool {
    response
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"))
}

/// The data of each server-sent event that has any.
pub(super) fn read_events(response: Response) -> impl Stream<Item = Result<String, Failure>> {
    let events = SseByteStream::new(bounded_body(response)).map_err(|error| cut_off(&error));
    events.try_filter_map(async |event| Ok(event.data.filter(|data| !data.trim().is_empty())))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use reqwest::header::HeaderMap;

    use super::retry_after;

    #[test]
    fn a_pause_may_be_seconds_milliseconds_or_a_date() {
        let pause = |name: &str, value: &str| {
            retry_after(&HeaderMap::from_iter([(
                name.parse().unwrap(),
                value.parse().unwrap(),
            )]))
        };
        assert_eq!(pause("retry-after", "2"), Some(Duration::from_secs(2)));
        assert_eq!(
            pause("retry-after-ms", "1500"),
            Some(Duration::from_millis(1500))
        );
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
        assert!((900..=1000).contains(&pause("retry-after", &date).unwrap().as_secs()));
        assert_eq!(
            ["-1", "NaN", "1e400", "soon"].map(|value| pause("retry-after", value)),
            [None; 4]
        );
    }
}
