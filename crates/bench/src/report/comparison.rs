//! Lines several runs up side by side.

use super::Report;
use super::figures::Figure;
use super::row::Row;

/// Everything that the runs measured in one mode.
pub(super) struct Section<'a> {
    pub(super) mode: &'a str,
    pub(super) columns: Vec<Column<'a>>,
}

/// One run's figures for one workload.
pub(super) struct Column<'a> {
    /// The index of its report.
    pub(super) run: usize,
    pub(super) row: &'a Row,
}

impl<'a> Section<'a> {
    /// Keeps the columns of one workload next to each other.
    fn add(&mut self, column: Column<'a>) {
        let last_alike = self
            .columns
            .iter()
            .rposition(|other| other.row.name == column.row.name);
        match last_alike {
            Some(index) => self.columns.insert(index + 1, column),
            None => self.columns.push(column),
        }
    }
}

/// One section for each mode, in the order in which the modes first appear.
pub(super) fn sections(reports: &[Report]) -> Vec<Section<'_>> {
    let mut sections: Vec<Section<'_>> = Vec::new();
    for (run, report) in reports.iter().enumerate() {
        let mode = report.findings.mode.as_str();
        let index = match sections.iter().position(|section| section.mode == mode) {
            Some(index) => index,
            None => {
                let columns = Vec::new();
                sections.push(Section { mode, columns });
                sections.len() - 1
            }
        };
        for row in &report.findings.rows {
            sections[index].add(Column { run, row });
        }
    }
    sections
}

/// The figures that at least one of the columns has.
pub(super) fn known_figures(columns: &[Column<'_>]) -> Vec<Figure> {
    let is_known = |&figure: &Figure| {
        columns
            .iter()
            .any(|column| column.row.get(figure).is_some())
    };
    Figure::ALL.iter().copied().filter(is_known).collect()
}

/// A name for each run. Runs that share a name within a mode are numbered.
pub(super) fn run_names(reports: &[Report]) -> Vec<String> {
    let mut names = Vec::new();
    for (index, report) in reports.iter().enumerate() {
        let is_alike = |other: &&Report| {
            other.name == report.name && other.findings.mode == report.findings.mode
        };
        if reports.iter().filter(is_alike).count() == 1 {
            names.push(report.name.clone());
        } else {
            let number = reports[..=index].iter().filter(is_alike).count();
            names.push(format!("{} #{number}", report.name));
        }
    }
    names
}

/// A warning for each run that did not do the same work as the first run of its mode.
pub(crate) fn mismatches(reports: &[Report]) -> Vec<String> {
    let mut warnings = Vec::new();
    for report in reports {
        let first = reports
            .iter()
            .find(|other| other.findings.mode == report.findings.mode)
            .unwrap_or(report);
        let options = differing_options(first, report);
        if !options.is_empty() {
            warnings.push(format!(
                "the workloads of {} and {} differ in {}",
                first.name,
                report.name,
                options.join(", ")
            ));
        }
    }
    warnings
}

pub(super) fn differing_options<'a>(first: &Report, report: &'a Report) -> Vec<&'a str> {
    let Some(options) = report.findings.workload.as_object() else {
        return Vec::new();
    };
    options
        .iter()
        .filter(|(name, value)| first.findings.workload.get(name) != Some(value))
        .map(|(name, _)| name.as_str())
        .collect()
}
