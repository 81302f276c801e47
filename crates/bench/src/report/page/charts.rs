//! Fills each measure's chart with the bars of a benchmark's runs.

use reflexd_formatting::{Bar, BarChart, BarGroup, Colour, counted};

use super::bars::{Entry, answered};
use super::measures::{MEASURES, Measure};
use super::runs::{Benchmark, Mode, Run};
use crate::report::figures::Figure;
use crate::report::row::UPSTREAM_ONLY;

/// The grey of the palette, which sets an upstream apart from the servers.
const UPSTREAM_COLOUR: Colour = Colour(6);

/// Rows whose bars stand together, because they are of the same work.
struct Case<'a> {
    label: String,
    entries: Vec<Entry<'a>>,
}

/// The charts that have at least one value.
pub(super) fn of(benchmark: &Benchmark<'_>) -> Vec<BarChart<'static>> {
    let cases = match benchmark.mode {
        Mode::Raw | Mode::Unknown => case_for_each_row(benchmark),
        Mode::Replay | Mode::Decisions => vec![one_case(benchmark)],
    };
    let run_count = benchmark.runs.len();
    let charts = MEASURES
        .iter()
        .map(|measure| chart(measure, &cases, run_count));
    charts.filter(|chart| !chart.groups.is_empty()).collect()
}

fn case_for_each_row<'a>(benchmark: &'a Benchmark<'_>) -> Vec<Case<'a>> {
    let mut names = Vec::new();
    let mut cases = Vec::new();
    for row in benchmark.runs.iter().flat_map(|run| run.rows()) {
        if names.contains(&&row.name) {
            continue;
        }
        names.push(&row.name);
        let entries = benchmark.runs.iter().map(|run| Entry {
            label: run.name.clone(),
            colour: run.colour,
            row: run.row(&row.name).ok_or("not measured"),
            has_machine_price: run.has_machine_price(),
        });
        cases.push(Case {
            label: raw_case_label(&row.name).unwrap_or_else(|| row.name.clone()),
            entries: entries.collect(),
        });
    }
    cases
}

/// Puts `depth 1024, batch 4` into words.
fn raw_case_label(name: &str) -> Option<String> {
    let (depth, batch) = name.strip_prefix("depth ")?.split_once(", batch ")?;
    let requests = match batch.parse().ok()? {
        1 => "1 request".into(),
        batch => format!("{} at once", counted(batch, "request")),
    };
    let context = match depth.parse().ok()? {
        0 => "no context".into(),
        depth => format!("{} of context", counted(depth, "token")),
    };
    Some(format!("{requests}, {context}"))
}

fn one_case<'a>(benchmark: &'a Benchmark<'_>) -> Case<'a> {
    let mut entries = Vec::new();
    for run in &benchmark.runs {
        for row in run.rows() {
            let (mut label, colour) = if row.name == UPSTREAM_ONLY {
                (upstream_label(benchmark, run), UPSTREAM_COLOUR)
            } else {
                (run.name.clone(), run.colour)
            };
            let failures = row.get(Figure::Failures).unwrap_or(0.0);
            if failures > 0.0 {
                label += &format!(" ({failures} failed)");
            }
            // A run in which nothing was answered would otherwise have the best total time.
            let row = (answered(row) != Some(0.0)).then_some(row);
            entries.push(Entry {
                label,
                colour,
                row: row.ok_or("nothing answered"),
                has_machine_price: run.has_machine_price(),
            });
        }
    }
    let label = String::new();
    Case { label, entries }
}

fn upstream_label(benchmark: &Benchmark<'_>, run: &Run<'_>) -> String {
    match benchmark.runs.len() {
        1 => "upstream alone".into(),
        _ => format!("upstream alone, of {}", run.name),
    }
}

fn chart(measure: &Measure, cases: &[Case<'_>], run_count: usize) -> BarChart<'static> {
    let mut groups = Vec::new();
    for case in cases {
        groups.extend(groups_of_case(measure, case));
    }
    let can_rank = run_count == 1 || !measure.is_share_of_ceiling();
    BarChart {
        title: measure.title,
        meaning: measure.meaning,
        better: can_rank.then_some(measure.better),
        scale: measure.unit.scale(),
        unit: measure.unit.axis_title(),
        groups,
    }
}

fn groups_of_case(measure: &Measure, case: &Case<'_>) -> Vec<BarGroup> {
    let mut groups = Vec::new();
    for &(figure, label) in measure.figures {
        let (scant, others): (Vec<_>, Vec<_>) = case
            .entries
            .iter()
            .partition(|entry| entry.slowest_of(figure).is_some());
        groups.extend(group(measure, figure, label, &others));
        // A 90th percentile that is the slowest would only repeat the 99th.
        if matches!(figure, Figure::FirstToken99 | Figure::Latency99) {
            groups.extend(group(measure, figure, "Slowest", &scant));
        }
    }
    if case.entries.len() == 1 {
        return without_run_name(case, groups);
    }
    for group in &mut groups {
        let separator = if case.label.is_empty() || group.label.is_empty() {
            ""
        } else {
            ". "
        };
        group.label = format!("{}{separator}{}", case.label, group.label);
    }
    groups
}

/// A group needs at least one value.
fn group(
    measure: &Measure,
    figure: Figure,
    label: &str,
    entries: &[&Entry<'_>],
) -> Option<BarGroup> {
    let bars = entries
        .iter()
        .filter_map(|entry| entry.bar(figure, measure.unit));
    let bars: Vec<Bar> = bars.collect();
    let has_value = bars.iter().any(|bar| bar.value.is_some());
    let label = label.to_owned();
    has_value.then_some(BarGroup { label, bars })
}

/// A lone run's name need not stand over every bar, so its bars take their groups' labels.
fn without_run_name(case: &Case<'_>, groups: Vec<BarGroup>) -> Vec<BarGroup> {
    let mut heading = case.label.clone();
    let mut bars = Vec::new();
    for group in groups {
        for mut bar in group.bars {
            if !group.label.is_empty() {
                bar.label = group.label.clone();
            } else if !heading.is_empty() {
                bar.label = std::mem::take(&mut heading);
            }
            bars.push(bar);
        }
    }
    if bars.is_empty() {
        return Vec::new();
    }
    vec![BarGroup {
        label: heading,
        bars,
    }]
}
