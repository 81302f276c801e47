//! What a run found and where, as it is saved.

mod figures;
mod page;
mod text;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use reflexd_user_files::text_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use self::figures::rounded;
pub(super) use self::figures::{Figure, Row, percentile};
pub(super) use self::page::page;
pub(super) use self::text::text;
use super::costs::Prices;

pub(super) const VERSION: &str = concat!("reflexd ", env!("CARGO_PKG_VERSION"));
const FORMAT: u64 = 1;

/// Messages often differ only in a number.
const MAX_ERRORS: usize = 10;

#[derive(Deserialize, Serialize)]
pub(super) struct Report {
    format: u64,
    name: String,
    time: String,
    measured_by: String,
    /// The one that measured.
    machine: Machine,
    server: ServerFacts,
    prices: Prices,
    #[serde(flatten)]
    pub(super) findings: Findings,
}

#[derive(Deserialize, Serialize)]
pub(super) struct ServerFacts {
    /// Absent for a server that the benchmark started, which has `settings`.
    pub(super) url: Option<String>,
    pub(super) software: String,
    pub(super) model: String,
    pub(super) settings: Option<Value>,
}

#[derive(Deserialize, Serialize)]
struct Machine {
    cpu: String,
    kernels: String,
    cores: usize,
    memory_bytes: u64,
    system: String,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Findings {
    mode: String,
    pub(super) workload: Value,
    pub(super) ceilings: Option<DeviceCeilings>,
    pub(super) rows: Vec<Row>,
    /// How often each happened.
    pub(super) errors: BTreeMap<String, usize>,
}

/// The most that a device was measured to do. A product is one multiplication and one addition.
#[derive(Clone, Deserialize, Serialize)]
pub struct DeviceCeilings {
    pub device: String,
    pub bytes_per_s: f64,
    pub float_products_per_s: f64,
    pub quantized_products_per_s: f64,
}

/// How reflexd would use the processor of the machine that measures.
pub struct Processor {
    /// The name of the instruction set.
    pub kernels: String,
    pub cores: usize,
}

impl Findings {
    pub(super) fn new(mode: &str, workload: &impl Serialize) -> Self {
        let workload = serde_json::to_value(workload).unwrap_or_default();
        Self {
            mode: mode.into(),
            workload,
            ceilings: None,
            rows: Vec::new(),
            errors: BTreeMap::new(),
        }
    }

    pub(super) fn fail(&mut self, error: String) {
        let has_room = self.errors.len() < MAX_ERRORS || self.errors.contains_key(&error);
        *self
            .errors
            .entry(if has_room {
                error
            } else {
                "other errors".into()
            })
            .or_default() += 1;
    }
}

impl Machine {
    fn this(processor: Processor) -> Self {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted).ok();
        let cpu = system
            .as_ref()
            .and_then(|system| system.cpus().first())
            .map(|cpu| cpu.brand().trim());
        Self {
            cpu: cpu
                .filter(|brand| !brand.is_empty())
                .unwrap_or(std::env::consts::ARCH)
                .into(),
            kernels: processor.kernels,
            cores: processor.cores,
            memory_bytes: system.as_ref().map_or(0, System::total_memory),
            system: System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into()),
        }
    }
}

impl Report {
    pub(super) fn new(
        name: Option<String>,
        server: ServerFacts,
        prices: Prices,
        findings: Findings,
        processor: Processor,
    ) -> Self {
        let (name, time) = (
            name.unwrap_or_else(|| server.software.clone()),
            format!("{:.0}", jiff::Timestamp::now()),
        );
        Self {
            format: FORMAT,
            name,
            time,
            measured_by: VERSION.into(),
            machine: Machine::this(processor),
            server,
            prices,
            findings,
        }
    }

    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let value: Value =
                serde_json::from_str(&text_file::read(path)?).context("this is not JSON")?;
            let format = value["format"]
                .as_u64()
                .context("this is not a file that `reflexd bench --json` wrote")?;
            ensure!(
                format <= FORMAT,
                "its format, {format}, is that of a newer reflexd"
            );
            Ok(serde_json::from_value(value)?)
        };
        read().with_context(|| path.display().to_string())
    }

    pub(super) fn write(&self, path: &Path) -> anyhow::Result<()> {
        std::fs::write(path, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| path.display().to_string())
    }

    /// What was measured, where and how.
    fn notes(&self) -> Vec<String> {
        let (
            Machine {
                cpu,
                cores,
                memory_bytes,
                system,
                ..
            },
            server,
        ) = (&self.machine, &self.server);
        let place = server
            .url
            .clone()
            .unwrap_or_else(|| listed(server.settings.as_ref().unwrap_or(&Value::Null)));
        let memory = bytesize::ByteSize(*memory_bytes);
        let mut notes = vec![
            format!("{} with {} ({place})", server.software, server.model),
            format!(
                "{}: {}",
                self.findings.mode,
                listed(&self.findings.workload)
            ),
            format!(
                "Measured at {} by {}, on {cpu}, {cores} cores, {memory}, {system}",
                self.time, self.measured_by
            ),
        ];
        notes.extend(self.findings.ceilings.as_ref().map(|ceilings| {
            let [bytes, floats, quantized] =
                [ceilings.bytes_per_s, ceilings.float_products_per_s, ceilings.quantized_products_per_s]
                    .map(|rate| rounded(rate / 1e9));
            format!(
                "Ceilings of {}: {bytes} GB/s; {floats} billion multiply-adds a second, or {quantized} quantized",
                ceilings.device
            )
        }));
        notes.extend(
            self.prices
                .machine_usd_per_hour
                .map(|usd| format!("The machine costs ${usd} an hour")),
        );
        notes.extend(self.prices.upstream_prices.map(|each| {
            format!(
                "Upstream, a million tokens cost ${} in, ${} cached and ${} out",
                each.input, each.cached_input, each.output
            )
        }));
        notes.extend(
            self.findings
                .errors
                .iter()
                .map(|(error, count)| format!("Failed ({count}): {error}")),
        );
        notes
    }
}

/// The members that are set.
fn listed(object: &Value) -> String {
    let describe = |(name, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::Array(items) if items.is_empty() => None,
        Value::String(text) => Some(format!("{name} {text}")),
        other => Some(format!("{name} {other}")),
    };
    object
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(describe)
        .collect::<Vec<_>>()
        .join(", ")
}

/// Runs that stand side by side, but did not do the same work.
pub(super) fn mismatches(reports: &[Report]) -> impl Iterator<Item = String> {
    reports.iter().filter_map(|report| {
        let first = reports
            .iter()
            .find(|other| other.findings.mode == report.findings.mode)?;
        let (theirs, own) = (
            &first.findings.workload,
            report.findings.workload.as_object()?,
        );
        let differing: Vec<&str> = own
            .iter()
            .filter(|(name, value)| theirs.get(name) != Some(value))
            .map(|(name, _)| &**name)
            .collect();
        (!differing.is_empty()).then(|| {
            format!(
                "the workloads of {} and {} differ in {}",
                first.name,
                report.name,
                differing.join(", ")
            )
        })
    })
}

/// One run's figures for one workload.
struct Column<'a> {
    /// Its place among the reports.
    run: usize,
    row: &'a Row,
}

/// Each mode with its columns. Those of one workload are side by side.
fn by_mode(reports: &[Report]) -> Vec<(&str, Vec<Column<'_>>)> {
    let mut modes: Vec<(&str, Vec<Column<'_>>)> = Vec::new();
    for (run, Report { findings, .. }) in reports.iter().enumerate() {
        let known = modes.iter().position(|(mode, _)| *mode == findings.mode);
        let index = known.unwrap_or_else(|| {
            modes.push((&findings.mode, Vec::new()));
            modes.len() - 1
        });
        let columns = &mut modes[index].1;
        for row in &findings.rows {
            let after = columns
                .iter()
                .rposition(|column| column.row.name == row.name);
            columns.insert(
                after.map_or(columns.len(), |last| last + 1),
                Column { run, row },
            );
        }
    }
    modes
}

fn figures_in<'a>(columns: &'a [Column<'_>]) -> impl Iterator<Item = Figure> + 'a {
    Figure::ALL.iter().copied().filter(|&figure| {
        columns
            .iter()
            .any(|column| column.row.get(figure).is_some())
    })
}

/// Runs that share a name within a mode are numbered.
fn names(reports: &[Report]) -> Vec<String> {
    let name = |(index, report): (usize, &Report)| {
        let is_alike = |other: &&Report| {
            other.name == report.name && other.findings.mode == report.findings.mode
        };
        match reports.iter().filter(is_alike).count() {
            1 => report.name.clone(),
            _ => format!(
                "{} #{}",
                report.name,
                reports[..=index].iter().filter(is_alike).count()
            ),
        }
    };
    reports.iter().enumerate().map(name).collect()
}
