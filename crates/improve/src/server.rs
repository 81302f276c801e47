//! The routes of a running server that `improve` calls, for one task.

use anyhow::{Context, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::playbook::Playbook;

/// The server's name for the harness without a playbook.
pub(crate) const PLAIN: &str = "plain";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'@');

pub struct Server {
    pub client: Client,
    /// It has no `/v1` and no slash at its end.
    pub url: String,
    pub key: Option<String>,
    pub task: String,
}

#[derive(Deserialize)]
pub struct Proposal {
    pub playbook: Option<Playbook>,
    /// Why there is none.
    pub cause: Option<String>,
    pub failed_runs: usize,
    pub successful_runs: usize,
    pub cost_usd: Option<f64>,
}

#[derive(Deserialize)]
pub(crate) struct StoredRun {
    pub(crate) reward: Option<f64>,
    pub(crate) input_tokens: u64,
    pub(crate) output_tokens: u64,
    pub(crate) cost_usd: Option<f64>,
    timeline: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    outcome: String,
}

impl StoredRun {
    pub(crate) fn empty() -> Self {
        Self {
            reward: None,
            input_tokens: 0,
            output_tokens: 0,
            cost_usd: Some(0.0),
            timeline: Vec::new(),
        }
    }

    pub(crate) fn has_step_that_is(&self, outcome: &str) -> bool {
        self.timeline.iter().any(|step| step.outcome == outcome)
    }
}

#[derive(Deserialize)]
struct Task {
    candidates: Vec<Playbook>,
}

pub(crate) fn new_run_name() -> String {
    format!("improve-{:016x}", fastrand::u64(..))
}

fn escaped(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED).to_string()
}

impl Server {
    pub(crate) async fn playbooks(&self) -> anyhow::Result<Vec<Playbook>> {
        let task: Option<Task> = self.get(&self.task_path("")).await?;
        Ok(task.map(|task| task.candidates).unwrap_or_default())
    }

    /// The server checks the model before it finds that it has no such run, so this costs nothing.
    pub(crate) async fn check_model(&self, model: Option<&str>) -> anyhow::Result<()> {
        let body = json!({"model": model, "base": PLAIN, "runs": [new_run_name()]});
        let (status, body) = self
            .call(Method::POST, &self.task_path("/proposals"), Some(body))
            .await?;
        if body["error"]["code"] != "no_runs_to_read" {
            parsed::<Value>(status, body)?;
        }
        Ok(())
    }

    /// Without any `runs`, the model reads the latest that have followed the base.
    pub async fn propose(
        &self,
        model: Option<&str>,
        base: Option<&str>,
        runs: &[String],
    ) -> anyhow::Result<Proposal> {
        let body = json!({"model": model, "base": base, "runs": runs});
        self.send(Method::POST, &self.task_path("/proposals"), body)
            .await
    }

    pub async fn accept(&self, playbook: &str, reason: Option<&str>) -> anyhow::Result<()> {
        self.decide(playbook, "accept", reason).await
    }

    pub async fn reject(&self, playbook: &str, reason: Option<&str>) -> anyhow::Result<()> {
        self.decide(playbook, "reject", reason).await
    }

    async fn decide(&self, playbook: &str, verb: &str, reason: Option<&str>) -> anyhow::Result<()> {
        let path = self.task_path(&format!("/playbooks/{}/{verb}", escaped(playbook)));
        self.send::<Value>(Method::POST, &path, json!({"reason": reason}))
            .await?;
        Ok(())
    }

    pub(crate) async fn run(&self, run: &str) -> anyhow::Result<Option<StoredRun>> {
        self.get(&format!("/v1/runs/{run}")).await
    }

    pub(crate) async fn score(&self, run: &str, reward: f64, note: &str) -> anyhow::Result<()> {
        let body =
            json!({"run": run, "reward": reward, "note": (!note.is_empty()).then_some(note)});
        self.send::<Value>(Method::POST, "/v1/feedback", body)
            .await?;
        Ok(())
    }

    /// A run that has never begun counts as deleted.
    pub(crate) async fn delete_run(&self, run: &str) -> anyhow::Result<()> {
        let (status, body) = self
            .call(Method::DELETE, &format!("/v1/runs/{run}"), None)
            .await?;
        if status != StatusCode::NOT_FOUND {
            parsed::<Value>(status, body)?;
        }
        Ok(())
    }

    /// The base URL under which a harness makes this run, with this playbook.
    pub(crate) fn url_of_run(&self, run: &str, playbook: &str) -> String {
        let task = escaped(&self.task);
        format!(
            "{}/tasks/{task}/runs/{run}/playbooks/{}",
            self.url,
            escaped(playbook)
        )
    }

    fn task_path(&self, rest: &str) -> String {
        format!("/v1/tasks/{}{rest}", escaped(&self.task))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<Option<T>> {
        match self.call(Method::GET, path, None).await? {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, body) => parsed(status, body).map(Some),
        }
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Value,
    ) -> anyhow::Result<T> {
        let (status, body) = self.call(method, path, Some(body)).await?;
        parsed(status, body)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<(StatusCode, Value)> {
        let mut request = self.client.request(method, format!("{}{path}", self.url));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        if let Some(body) = body {
            request = request.json(&body);
        }
        let exchange = async {
            let response = request.send().await?;
            reqwest::Result::Ok((response.status(), response.json().await?))
        };
        exchange
            .await
            .with_context(|| format!("the server at {} has not answered", self.url))
    }
}

fn parsed<T: DeserializeOwned>(status: StatusCode, body: Value) -> anyhow::Result<T> {
    if !status.is_success() {
        let message = body["error"]["message"].as_str().unwrap_or_default();
        bail!("the server says ({status}): {message}");
    }
    serde_json::from_value(body).context("the server's answer is not what this version expects")
}
