//! Shows runs as tables for the terminal.

use reflexd_formatting::grid;

use super::Report;
use super::comparison::{Column, known_figures, run_names, sections};
use super::notes::notes;

/// More columns would not fit a terminal, so they go into a further table.
const MAX_COLUMNS: usize = 4;

pub(crate) fn render(reports: &[Report]) -> String {
    let names = run_names(reports);
    let mut text = String::new();
    for section in sections(reports) {
        for columns in section.columns.chunks(MAX_COLUMNS) {
            text += &table(section.mode, columns, &names);
        }
    }

    for (report, name) in reports.iter().zip(&names) {
        text += &format!("{}\n", printable(name));
        for note in notes(report) {
            text += &format!("  {}\n", printable(&note));
        }
    }
    text
}

fn table(mode: &str, columns: &[Column<'_>], run_names: &[String]) -> String {
    let workloads = columns.iter().map(|column| column.row.name.clone());
    let mut lines = vec![line(mode, workloads)];
    if run_names.len() > 1 {
        let runs = columns.iter().map(|column| run_names[column.run].clone());
        lines.push(line("", runs));
    }

    for figure in known_figures(columns) {
        let values = columns.iter().map(|column| match column.row.get(figure) {
            Some(value) => figure.format(value),
            None => "-".into(),
        });
        lines.push(line(figure.label(), values));
    }
    grid(&lines, 1)
}

fn line(label: &str, cells: impl Iterator<Item = String>) -> Vec<String> {
    let mut line = vec![printable(label)];
    line.extend(cells.map(|cell| printable(&cell)));
    line
}

/// Text from a saved run or from a server must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
