//! Reads CSV as people save it: with any usual separator, and with anything above the header.

use anyhow::{Context, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};
use reflexd_wire::decisions::Question;
use serde_json::Value;

use super::label::option_index;
use super::record::{Record, normalize};

/// Of two separators that fit equally well, the later one is taken.
const SEPARATORS: [u8; 4] = *b"|\t;,";

/// Titles, notes and Excel's `sep=;` may take this many lines above the header.
const MAX_LINES_ABOVE: usize = 100;

const MAX_HEADER_BYTES: usize = 64 << 10;

pub(super) struct Table {
    pub(super) separator: char,
    pub(super) records: Vec<Record>,
}

struct Header {
    /// The offset in the text at which the header ends.
    end: usize,
    separator: u8,
    names: Vec<String>,
}

fn reader(text: &str, separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

fn header_at(text: &str, start: usize, separator: u8) -> Option<Header> {
    let end = text.floor_char_boundary(start + MAX_HEADER_BYTES);
    let mut reader = reader(&text[start..end], separator);
    let cells = reader.records().next()?.ok()?;
    Some(Header {
        end: start + reader.position().byte() as usize,
        separator,
        names: cells.iter().map(normalize).collect(),
    })
}

/// Finds the first line with the most of the wanted columns. If no line has any, one with several
/// names is taken, so that the error can list them.
fn find_header(text: &str, count_wanted: impl Fn(&[String]) -> usize) -> Option<Header> {
    let mut line_starts = vec![0];
    for (line_end, _) in text.match_indices('\n').take(MAX_LINES_ABOVE) {
        line_starts.push(line_end + 1);
    }

    // `max_by_key` takes the last of equals, so the lines are tried from the bottom up.
    let candidates = line_starts.into_iter().rev().flat_map(|start| {
        SEPARATORS
            .into_iter()
            .filter_map(move |separator| header_at(text, start, separator))
    });
    candidates.max_by_key(|header| {
        let filled = header.names.iter().filter(|name| !name.is_empty()).count();
        (count_wanted(&header.names), filled.min(2))
    })
}

/// Returns what follows a cell in the text as it was written, unless the cell is not there.
fn after_cell<'a>(written: &'a str, cell: &str) -> Option<&'a str> {
    if !written.starts_with('"') {
        return written.strip_prefix(cell);
    }
    // The reader counts spaces after the closing quote as part of the cell.
    for content in [cell, cell.trim_end_matches(' ')] {
        let quoted = format!("\"{}\"", content.replace('"', "\"\""));
        if let Some(rest) = written.strip_prefix(&quoted) {
            return Some(rest.trim_start_matches(' '));
        }
    }
    None
}

/// The reader accepts any quotes, so one that is left open would swallow the rows after it.
fn has_sound_quotes(mut written: &str, cells: &StringRecord) -> bool {
    for cell in cells {
        let Some(rest) = after_cell(written, cell) else {
            return false;
        };
        written = rest.get(1..).unwrap_or_default();
    }
    true
}

/// A stray quote that a later one happens to close makes well-formed CSV. It shows only in that
/// lines with labels turn up inside the cell.
pub(super) fn has_swallowed_rows(
    record: &Record,
    label: &Value,
    separator: char,
    question: &Question,
) -> bool {
    let label_column = record
        .members
        .iter()
        .position(|(_, cell)| std::ptr::eq(cell, label));
    let Some(label_column) = label_column else {
        return false;
    };
    let is_number = |cell: &str| cell.parse::<f64>().is_ok();
    let has_numeric_label = label.as_str().is_some_and(is_number);

    let multiline_cells = record
        .members
        .iter()
        .filter_map(|(_, cell)| cell.as_str())
        .filter(|cell| cell.contains('\n'));
    for line in multiline_cells.flat_map(str::lines) {
        // Prose has "yes, " and "1,200" too, but with a space after the comma, or beside labels
        // that are words.
        let cells: Vec<&str> = line.split(separator).collect();
        if cells.len() != record.members.len() || cells.iter().any(|cell| cell.starts_with(' ')) {
            continue;
        }
        let cell = cells[label_column];
        if is_number(cell) == has_numeric_label && option_index(&cell.into(), question).is_ok() {
            return true;
        }
    }
    false
}

/// `count_wanted` says how many of the wanted columns are among some names.
pub(super) fn read(text: &str, count_wanted: impl Fn(&[String]) -> usize) -> anyhow::Result<Table> {
    let header = find_header(text, count_wanted).context("there are no rows")?;
    let (above, body) = text.split_at(header.end);
    let lines_above = above.matches('\n').count();
    let columns = header.names.len();

    let mut records = Vec::new();
    for cells in reader(body, header.separator).into_records() {
        let cells = cells?;
        let (written, line) = locate_row(body, &cells);
        let line = lines_above + line;
        ensure!(
            has_sound_quotes(written, &cells),
            "line {line}: a cell opens with a quote, and is not closed by one; \
             write a quote inside a cell as \"\""
        );

        let texts: Vec<&str> = cells.iter().map(str::trim).collect();
        let Some(last_filled) = texts.iter().rposition(|text| !text.is_empty()) else {
            continue;
        };
        if last_filled >= columns || texts.len() < columns {
            let count = texts.len();
            bail!("line {line}: it has {count} cells, and the header {columns}; check its quotes");
        }
        let values = texts.into_iter().map(Value::from);
        let members = header.names.iter().cloned().zip(values).collect();
        records.push(Record { line, members });
    }
    Ok(Table {
        separator: header.separator.into(),
        records,
    })
}

/// Returns the rest of `body` from the start of a row, and the number of that line in `body`.
fn locate_row<'a>(body: &'a str, cells: &StringRecord) -> (&'a str, usize) {
    // The position is that of the end of the row before, and blank lines may follow it.
    let byte = cells.position().map_or(0, |position| position.byte());
    let line = cells.position().map_or(0, |position| position.line());
    let after_previous = body.get(byte as usize..).unwrap_or_default();
    let written = after_previous.trim_start_matches('\n');
    let blank_lines = after_previous.len() - written.len();
    (written, line as usize + blank_lines)
}
