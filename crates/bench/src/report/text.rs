//! Runs as tables for the terminal.

use reflexd_formatting::grid;

use super::{Column, Report, by_mode, figures_in, names};

/// More would not fit a terminal.
const MAX_COLUMNS: usize = 4;

/// A saved run, or a server's name for itself, must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub(crate) fn text(reports: &[Report]) -> String {
    let (names, mut text) = (names(reports), String::new());
    for (mode, columns) in by_mode(reports) {
        for columns in columns.chunks(MAX_COLUMNS) {
            let line = |label: &str, cell: &dyn Fn(&Column<'_>) -> String| {
                [label.to_owned()]
                    .into_iter()
                    .chain(columns.iter().map(cell))
                    .map(|text| plain(&text))
                    .collect()
            };
            let mut lines: Vec<Vec<String>> = vec![line(mode, &|column| column.row.name.clone())];
            lines
                .extend((reports.len() > 1).then(|| line("", &|column| names[column.run].clone())));
            lines.extend(figures_in(columns).map(|figure| {
                line(figure.label(), &|column| {
                    column
                        .row
                        .get(figure)
                        .map_or("-".into(), |value| figure.show(value))
                })
            }));
            text += &grid(&lines, 1);
        }
    }
    for (report, name) in reports.iter().zip(&names) {
        text += &format!("{}\n", plain(name));
        text.extend(
            report
                .notes()
                .iter()
                .map(|note| format!("  {}\n", plain(note))),
        );
    }
    text
}
