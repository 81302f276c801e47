//! Fills each measure's chart with the bars of a benchmark's runs.

use reflexd_formatting::{Bar, BarChart, BarGroup, Colour, counted, percent};

use super::measures::{MEASURES, Measure};
use super::noise;
use super::runs::{Benchmark, Mode, Run};
use crate::report::figures::Figure;
use crate::report::row::{Row, UPSTREAM_ONLY};

/// The grey of the palette, which sets an upstream apart from the servers.
const UPSTREAM_COLOUR: Colour = Colour(6);

/// Rows whose bars stand together, because they are of the same work.
struct Case<'a> {
    label: String,
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    label: String,
    colour: Colour,
    row: Option<&'a Row>,
}

/// The charts that have at least one value.
pub(super) fn of(benchmark: &Benchmark<'_>) -> Vec<BarChart<'static>> {
    let cases = match benchmark.mode {
        Mode::Raw | Mode::Unknown => case_for_each_row(benchmark),
        Mode::Replay | Mode::Decisions => vec![one_case(benchmark)],
    };
    let charts = MEASURES.iter().map(|measure| chart(measure, &cases));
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
            row: run.row(&row.name),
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
            let answered = row.get(Figure::Requests).or(row.get(Figure::Tasks));
            let row = (answered != Some(0.0)).then_some(row);
            entries.push(Entry { label, colour, row });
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

fn chart(measure: &Measure, cases: &[Case<'_>]) -> BarChart<'static> {
    let mut groups = Vec::new();
    for case in cases {
        groups.extend(groups_of_case(measure, case));
    }
    BarChart {
        title: measure.title,
        meaning: measure.meaning,
        better: measure.better,
        scale: measure.unit.scale(),
        unit: measure.unit.axis_title(),
        groups,
    }
}

fn groups_of_case(measure: &Measure, case: &Case<'_>) -> Vec<BarGroup> {
    let mut groups = Vec::new();
    for &(figure, label) in measure.figures {
        let bars = case.entries.iter().map(|entry| bar(measure, figure, entry));
        let bars: Vec<Bar> = bars.collect();
        if bars.iter().any(|bar| bar.value.is_some()) {
            let label = label.to_owned();
            groups.push(BarGroup { label, bars });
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

fn bar(measure: &Measure, figure: Figure, entry: &Entry<'_>) -> Bar {
    let value = entry.row.and_then(|row| row.get(figure));
    let mut text = value.map_or_else(|| "no figure".into(), |value| measure.unit.format(value));
    if figure == Figure::Accuracy
        && let Some(share) = value
        && let Some(count) = entry.row.and_then(|row| row.get(Figure::Tasks))
    {
        let (low, high) = noise::interval(share, count);
        text += &format!(" ({} to {})", percent(low), percent(high));
    }
    Bar {
        label: entry.label.clone(),
        colour: entry.colour,
        value,
        text,
    }
}
