//! What a run found, and where it ran.
//!
//! `--json` saves a `Report` as it is. So the names of its fields, and of those of every type in
//! it, are a released format, which `docs/bench.md` describes.

pub(crate) mod comparison;
pub(crate) mod figures;
pub(crate) mod findings;
pub(crate) mod machine;
mod notes;
pub(crate) mod page;
pub(crate) mod row;
pub(crate) mod text;

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use reflexd_user_files::text_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::findings::Findings;
use self::machine::{Machine, Processor};
use crate::costs::Prices;

pub(crate) const VERSION: &str = concat!("reflexd ", env!("CARGO_PKG_VERSION"));
const FORMAT: u64 = 1;

#[derive(Deserialize, Serialize)]
pub(crate) struct Report {
    format: u64,
    name: String,
    time: String,
    measured_by: String,
    /// The machine that sent the requests, which need not be the server's.
    machine: Machine,
    server: ServerInfo,
    prices: Prices,
    #[serde(flatten)]
    pub(crate) findings: Findings,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct ServerInfo {
    /// A server that the benchmark started has no URL here, and has `settings` instead.
    pub(crate) url: Option<String>,
    pub(crate) software: String,
    pub(crate) model: String,
    pub(crate) settings: Option<Value>,
}

impl Report {
    pub(crate) fn new(
        name: Option<String>,
        server: ServerInfo,
        prices: Prices,
        findings: Findings,
        processor: Processor,
    ) -> Self {
        Self {
            format: FORMAT,
            name: name.unwrap_or_else(|| server.software.clone()),
            time: format!("{:.0}", jiff::Timestamp::now()),
            measured_by: VERSION.into(),
            machine: Machine::detect(processor),
            server,
            prices,
            findings,
        }
    }

    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        text_file::read(path)
            .and_then(|text| Self::parse(&text))
            .with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let value: Value = serde_json::from_str(text).context("this is not JSON")?;
        let format = value["format"]
            .as_u64()
            .context("this is not a file that `reflexd bench --json` wrote")?;
        ensure!(
            format <= FORMAT,
            "its format, {format}, is that of a newer reflexd"
        );
        Ok(serde_json::from_value(value)?)
    }

    pub(crate) fn write(&self, path: &Path) -> anyhow::Result<()> {
        let json = serde_json::to_string_pretty(self)?;
        fs::write(path, json + "\n").with_context(|| path.display().to_string())
    }
}
