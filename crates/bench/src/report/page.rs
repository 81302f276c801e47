//! Shows runs as one page of bar charts, which loads nothing else.

use reflexd_formatting::escaped;

use super::Report;
use super::comparison::{Column, Section, known_figures, run_names, sections};
use super::figures::{Figure, Unit};
use super::notes::notes;

/// This is Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999",
];

/// How one run appears in the charts.
struct Series {
    escaped_name: String,
    colour: &'static str,
}

pub(crate) fn render(reports: &[Report]) -> String {
    let series = series_of(reports);
    let sections: String = sections(reports)
        .iter()
        .map(|section| section_html(section, &series))
        .collect();
    let runs: String = reports
        .iter()
        .zip(&series)
        .map(|(report, series)| legend_entry(report, series))
        .collect();
    format!(include_str!("page.html"), sections = sections, runs = runs)
}

/// Colours go by name, so that a server keeps its colour from one mode to the next.
fn series_of(reports: &[Report]) -> Vec<Series> {
    let mut distinct_names = Vec::new();
    let mut series = Vec::new();
    for name in run_names(reports) {
        let index = match distinct_names.iter().position(|other| *other == name) {
            Some(index) => index,
            None => {
                distinct_names.push(name.clone());
                distinct_names.len() - 1
            }
        };
        series.push(Series {
            escaped_name: escaped(&name),
            colour: COLOURS[index % COLOURS.len()],
        });
    }
    series
}

fn section_html(section: &Section<'_>, series: &[Series]) -> String {
    let title = escaped(section.mode);
    let charts: String = known_figures(&section.columns)
        .into_iter()
        .map(|figure| chart(figure, &section.columns, series))
        .collect();
    format!("<h2>{title}</h2>\n<div class=\"charts\">\n{charts}</div>\n")
}

fn chart(figure: Figure, columns: &[Column<'_>], series: &[Series]) -> String {
    let full_scale = full_scale(figure, columns);
    let has_several_workloads = columns
        .iter()
        .any(|column| column.row.name != columns[0].row.name);

    let mut html = format!("<table><caption>{}</caption>\n", figure.label());
    let mut previous_workload = None;
    for column in columns {
        let Some(value) = column.row.get(figure) else {
            continue;
        };
        let workload = &column.row.name;
        if has_several_workloads && previous_workload != Some(workload) {
            let heading = escaped(workload);
            html += &format!("<tr><th colspan=\"3\" class=\"workload\">{heading}\n");
        }
        previous_workload = Some(workload);

        let percent = 100.0 * (value / full_scale).max(0.0);
        html += &bar(&series[column.run], percent, &figure.format(value));
    }
    html + "</table>\n"
}

/// The value of a bar that fills its track. For a share, that is at least 100%.
fn full_scale(figure: Figure, columns: &[Column<'_>]) -> f64 {
    let least = match figure.unit() {
        Unit::Share => 1.0,
        _ => f64::MIN_POSITIVE,
    };
    columns
        .iter()
        .filter_map(|column| column.row.get(figure))
        .fold(least, f64::max)
}

fn bar(series: &Series, percent: f64, value: &str) -> String {
    format!(
        "<tr><th>{}<td class=\"track\">\
         <div style=\"width: {percent:.1}%; background: {}\"></div><td>{value}\n",
        series.escaped_name, series.colour
    )
}

fn legend_entry(report: &Report, series: &Series) -> String {
    let mut html = format!(
        "<dt style=\"border-color: {}\">{}\n",
        series.colour, series.escaped_name
    );
    for note in notes(report) {
        html += &format!("<dd>{}\n", escaped(&note));
    }
    html
}
