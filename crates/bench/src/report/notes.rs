//! The lines under a table, which say what a run measured, where and how.

use bytesize::ByteSize;
use reflexd_formatting::rounded;
use serde_json::Value;

use super::findings::DeviceCeilings;
use super::{Report, ServerInfo};

pub(super) fn notes(report: &Report) -> Vec<String> {
    let findings = &report.findings;
    let mut notes = vec![
        server_note(&report.server),
        format!("{}: {}", findings.mode, list_members(&findings.workload)),
        machine_note(report),
    ];

    if let Some(ceilings) = &findings.ceilings {
        notes.push(ceilings_note(ceilings));
    }
    notes.extend(price_notes(report));
    for (error, count) in &findings.errors {
        notes.push(format!("Failed ({count}): {error}"));
    }
    notes
}

pub(super) fn price_notes(report: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(usd) = report.prices.machine_usd_per_hour {
        notes.push(format!("The machine costs ${usd} an hour"));
    }
    if let Some(prices) = report.prices.upstream_prices {
        notes.push(format!(
            "Upstream, a million tokens cost ${} in, ${} cached and ${} out",
            prices.input, prices.cached_input, prices.output
        ));
    }
    notes
}

fn server_note(server: &ServerInfo) -> String {
    let place = match &server.url {
        Some(url) => url.clone(),
        None => list_members(server.settings.as_ref().unwrap_or(&Value::Null)),
    };
    format!("{} with {} ({place})", server.software, server.model)
}

pub(super) fn machine_note(report: &Report) -> String {
    let machine = &report.machine;
    format!(
        "Measured at {} by {}, on {}, {} cores, {}, {}",
        report.time,
        report.measured_by,
        machine.cpu,
        machine.cores,
        ByteSize(machine.memory_bytes),
        machine.system
    )
}

fn ceilings_note(ceilings: &DeviceCeilings) -> String {
    let billions = |rate: f64| rounded(rate / 1e9);
    format!(
        "Ceilings of {}: {} GB/s; {} billion multiply-adds a second, or {} quantized",
        ceilings.device,
        billions(ceilings.bytes_per_s),
        billions(ceilings.float_products_per_s),
        billions(ceilings.quantized_products_per_s)
    )
}

/// Lists the members of an object that are set, as in `tasks 2, warm true`.
fn list_members(object: &Value) -> String {
    let Some(members) = object.as_object() else {
        return String::new();
    };
    let mut listed = Vec::new();
    for (name, value) in members {
        match value {
            Value::Null => {}
            Value::Array(items) if items.is_empty() => {}
            Value::String(text) => listed.push(format!("{name} {text}")),
            other => listed.push(format!("{name} {other}")),
        }
    }
    listed.join(", ")
}
