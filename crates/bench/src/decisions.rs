//! Labelled decisions, put to a cascade, to its upstream alone, or to any chat server.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use clap::Args;
use indicatif::ProgressBar;
use reflexd_chat::LOCAL;
use reflexd_user_files::labelled_rows::{self, Columns, LabelledRow};
use reflexd_wire::decisions::system_one;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::client::{AUTO, CHAT, Client, Fault};
use super::costs::{Prices, Tokens};
use super::pace::{Pace, progress};
use super::report::{Figure, Findings, Row};

const SYSTEM_ONE: &str = "systemone";
const USUAL_TASKS: usize = 40;
const MAX_BUILT_IN_TASKS: usize = 1 << 20;

/// For the estimate of what an upstream alone would charge.
const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_ANSWER: u64 = 8;

const MAX_CHAT_TOKENS: usize = 64;

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// JSON lines or CSV, with a state and its label in each row [default: built in]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    columns: Columns,

    /// The number of decisions, drawn from the file in a fixed shuffle [default: all in the file, or 40]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroUsize>,

    #[command(flatten)]
    #[serde(flatten)]
    pace: Pace,

    /// Then put them all to this upstream of the server alone, which is paid for
    #[arg(long, value_name = "NAME")]
    against: Option<String>,
}

struct Answer {
    latency: Duration,
    is_right: bool,
    /// Only a cascade says these.
    is_kept: Option<bool>,
    fee_usd: Option<f64>,
}

/// Test reports, whose right answers follow from how they are made.
fn built_in(count: usize) -> anyhow::Result<Vec<LabelledRow>> {
    let question = json!({"type": "noul", "instructions": "Did all the tests pass?"});
    let mut random = fastrand::Rng::with_seed(0);
    let row = |number| {
        let (passed, failed) = (
            random.u32(3..400),
            if random.bool() { 0 } else { random.u32(1..9) },
        );
        let verdict = if failed == 0 { "ok" } else { "FAILED" };
        let state = format!(
            "Build {number}\nrunning {} tests\ntest result: {verdict}. {passed} passed; {failed} failed",
            passed + failed
        );
        Ok(LabelledRow {
            inquiry: labelled_rows::decode(&state.into(), &question)?,
            label: usize::from(failed > 0),
        })
    };
    (1..=count).map(row).collect()
}

async fn ask_system_one(client: &Client, model: &str, row: &LabelledRow) -> Result<Answer, Fault> {
    let (question, body, start) = (
        &row.inquiry.questions[0],
        system_one::request_body(model, &row.inquiry, &Map::new()),
        Instant::now(),
    );
    let reply = client.post(SYSTEM_ONE, body).await?;
    let latency = start.elapsed();
    let given =
        system_one::read_answer(&reply, question).map_err(|cause| format!("the server {cause}"))?;
    let route = &reply["answers"][&question.id]["reflexd"];
    if route["degraded"] == true {
        return Err("an answer was degraded, since no upstream gave one".into());
    }
    let is_kept = route["tier"].as_str().map(|tier| tier == LOCAL);
    Ok(Answer {
        latency,
        is_right: given.mode() == row.label,
        is_kept,
        fee_usd: super::client::stated_fee(route),
    })
}

/// An answer outside the options is wrong, and no failure.
async fn ask_chat(client: &Client, model: &str, row: &LabelledRow) -> Result<Answer, Fault> {
    let question = &row.inquiry.questions[0];
    let options: Map<String, Value> = question
        .options
        .iter()
        .map(|option| (option.name.clone(), json!(option.description)))
        .collect();
    let answer = json!({"type": "string", "enum": options.keys().collect::<Vec<_>>()});
    let schema = json!({"type": "object", "properties": {"answer": answer}, "required": ["answer"], "additionalProperties": false});
    let task = json!({"question": question.instructions, "options": options});
    let body = json!({
        "model": model, "temperature": 0, "max_tokens": MAX_CHAT_TOKENS,
        "messages": [
            {"role": "system", "content": format!("{task}\nThe user sends a state. Reply in JSON, with the name of the best option as `answer`.")},
            {"role": "user", "content": *row.inquiry.state},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "decision", "strict": true, "schema": schema}},
    });
    let start = Instant::now();
    let reply = client.post(CHAT, body.to_string()).await?;
    let latency = start.elapsed();
    let text = reply["choices"][0]["message"]["content"]
        .as_str()
        .ok_or("a reply had no text")?;
    let is_right = serde_json::from_str::<Value>(text)
        .is_ok_and(|given| given["answer"] == question.options[row.label].name);
    Ok(Answer {
        latency,
        is_right,
        is_kept: None,
        fee_usd: None,
    })
}

impl Options {
    /// The files that it reads, which no output may overwrite.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.file
            .iter()
            .chain(&self.columns.question)
            .cloned()
            .collect()
    }

    pub(super) fn rows(&self) -> anyhow::Result<Vec<LabelledRow>> {
        let count = self.tasks.map(NonZeroUsize::get);
        let Some(file) = &self.file else {
            ensure!(
                self.columns.question.is_none(),
                "--question needs a --file of states and labels"
            );
            ensure!(
                count.is_none_or(|count| count <= MAX_BUILT_IN_TASKS),
                "--tasks may be at most {MAX_BUILT_IN_TASKS}"
            );
            return built_in(count.unwrap_or(USUAL_TASKS));
        };
        let mut rows = labelled_rows::read(file, &self.columns)?;
        // Files are often sorted by label, which a judge that learns would see as drift.
        fastrand::Rng::with_seed(0).shuffle(&mut rows);
        rows.truncate(count.unwrap_or(usize::MAX));
        Ok(rows)
    }

    pub(super) async fn run(
        &self,
        client: &Client,
        prices: Prices,
        model: Option<&str>,
        rows: &[LabelledRow],
    ) -> anyhow::Result<Findings> {
        let decides = client
            .has_route(SYSTEM_ONE)
            .await
            .map_err(|cause| anyhow!("cannot reach the server: {cause}"))?;
        if let Some(name) = &self.against {
            ensure!(
                decides && client.is_an_upstream(name),
                "--against: the server has no upstream named {name:?}"
            );
        }
        let progress = progress(rows.len() * (1 + usize::from(self.against.is_some())));
        let model = model.unwrap_or(if decides { AUTO } else { &client.model });
        let mut findings = Findings::new("decisions", self);
        findings.workload["route"] = if decides { SYSTEM_ONE } else { CHAT }.into();
        findings.workload["model"] = model.into();

        let (answers, wall) = self.ask_all(client, decides, model, rows, &progress).await;
        let mut row = Self::row("decisions", answers, wall, prices, &mut findings);
        let bytes: usize = rows
            .iter()
            .map(|row| row.inquiry.state.len() + row.inquiry.questions[0].json.len())
            .sum();
        let tokens = Tokens {
            prompt: (bytes / BYTES_PER_TOKEN) as u64,
            cached: Some(0),
            output: TOKENS_PER_ANSWER * rows.len() as u64,
        };
        row.set(
            Figure::UpstreamUsdPerTask,
            prices.upstream(tokens).map(|usd| usd / rows.len() as f64),
        );
        let alone = match &self.against {
            Some(name) => {
                let (answers, wall) = self.ask_all(client, decides, name, rows, &progress).await;
                // An upstream alone needs no machine. If the server has no prices for it, its cost is unknown.
                let is_priced = answers
                    .iter()
                    .flatten()
                    .any(|answer| answer.fee_usd > Some(0.0));
                let prices = Prices {
                    machine_usd_per_hour: is_priced.then_some(0.0),
                    ..prices
                };
                Some(Self::row(
                    "upstream only",
                    answers,
                    wall,
                    prices,
                    &mut findings,
                ))
            }
            None => None,
        };
        if let Some(alone) = &alone {
            row.set(
                Figure::FeeShare,
                row.get(Figure::Fee)
                    .zip(alone.get(Figure::Fee))
                    .map(|(own, whole)| own / whole),
            );
        }
        findings.rows.extend([row].into_iter().chain(alone));
        Ok(findings)
    }

    async fn ask_all(
        &self,
        client: &Client,
        decides: bool,
        model: &str,
        rows: &[LabelledRow],
        progress: &ProgressBar,
    ) -> (Vec<Result<Answer, Fault>>, Duration) {
        let ask = async |row| {
            let answer = if decides {
                ask_system_one(client, model, row).await
            } else {
                ask_chat(client, model, row).await
            };
            progress.inc(1);
            answer
        };
        self.pace.run(rows.iter().map(ask)).await
    }

    fn row(
        name: &str,
        outcomes: Vec<Result<Answer, Fault>>,
        wall: Duration,
        prices: Prices,
        findings: &mut Findings,
    ) -> Row {
        let asked = outcomes.len();
        let answers: Vec<Answer> = outcomes
            .into_iter()
            .filter_map(|outcome| outcome.map_err(|fault| findings.fail(fault)).ok())
            .collect();
        let (count, mut row) = (answers.len() as f64, Row::new(name));
        let share = |values: Vec<bool>| {
            values.iter().filter(|value| **value).count() as f64 / values.len() as f64
        };
        let fee = answers
            .iter()
            .filter_map(|answer| answer.fee_usd)
            .reduce(|a, b| a + b);
        row.set(Figure::Wall, wall.as_secs_f64());
        row.set(Figure::Tasks, count);
        row.set(Figure::Failures, asked as f64 - count);
        row.set_percentiles(Figure::LATENCY, answers.iter().map(|answer| answer.latency));
        row.set(Figure::RequestRate, count / wall.as_secs_f64());
        row.set(
            Figure::Kept,
            share(answers.iter().filter_map(|answer| answer.is_kept).collect()),
        );
        row.set(
            Figure::Accuracy,
            share(answers.iter().map(|answer| answer.is_right).collect()),
        );
        row.set(
            Figure::KeptAccuracy,
            share(
                answers
                    .iter()
                    .filter(|answer| answer.is_kept == Some(true))
                    .map(|answer| answer.is_right)
                    .collect(),
            ),
        );
        row.set(Figure::Fee, fee);
        row.set(
            Figure::UsdPerTask,
            prices.total(wall, fee).map(|usd| usd / count),
        );
        row
    }
}
