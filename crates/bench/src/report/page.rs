//! Runs as one page of bar charts, which loads nothing else.

use reflexd_formatting::escaped;

use super::{Column, Figure, Report, by_mode, figures_in, names};

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999",
];

struct Run {
    name: String,
    colour: &'static str,
}

fn chart(figure: Figure, columns: &[Column<'_>], runs: &[Run]) -> String {
    let values = || {
        columns
            .iter()
            .filter_map(|column| Some((column, column.row.get(figure)?)))
    };
    let full = values().map(|(_, value)| value).fold(
        if figure.is_a_share() {
            1.0
        } else {
            f64::MIN_POSITIVE
        },
        f64::max,
    );
    let has_several_workloads = columns
        .iter()
        .any(|column| column.row.name != columns[0].row.name);
    let (mut rows, mut workload) = (String::new(), None);
    for (column, value) in values() {
        if has_several_workloads && workload.replace(&column.row.name) != Some(&column.row.name) {
            rows += &format!(
                "<tr><th colspan=\"3\" class=\"workload\">{}\n",
                escaped(&column.row.name)
            );
        }
        let (Run { name, colour }, width) = (&runs[column.run], 100.0 * (value / full).max(0.0));
        rows += &format!(
            "<tr><th>{name}<td class=\"track\"><div style=\"width: {width:.1}%; background: {colour}\"></div><td>{}\n",
            figure.show(value)
        );
    }
    format!(
        "<table><caption>{}</caption>\n{rows}</table>\n",
        figure.label()
    )
}

pub(crate) fn page(reports: &[Report]) -> String {
    // A server keeps its colour from one mode to the next.
    let (names, mut seen) = (names(reports), Vec::new());
    let mut run = |name| {
        let index = seen
            .iter()
            .position(|other| *other == name)
            .unwrap_or(seen.len());
        seen.extend((index == seen.len()).then_some(name));
        Run {
            name: escaped(name),
            colour: COLOURS[index % COLOURS.len()],
        }
    };
    let runs: Vec<Run> = names.iter().map(|name| run(name.as_str())).collect();
    let section = |(mode, columns): (&str, Vec<Column<'_>>)| {
        let charts: String = figures_in(&columns)
            .map(|figure| chart(figure, &columns, &runs))
            .collect();
        format!(
            "<h2>{}</h2>\n<div class=\"charts\">\n{charts}</div>\n",
            escaped(mode)
        )
    };
    let about = |(report, Run { name, colour }): (&Report, &Run)| {
        let notes: String = report
            .notes()
            .iter()
            .map(|note| format!("<dd>{}\n", escaped(note)))
            .collect();
        format!("<dt style=\"border-color: {colour}\">{name}\n{notes}")
    };
    format!(
        include_str!("page.html"),
        sections = by_mode(reports)
            .into_iter()
            .map(section)
            .collect::<String>(),
        runs = reports.iter().zip(&runs).map(about).collect::<String>(),
    )
}
