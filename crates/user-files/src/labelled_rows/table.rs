//! Reads CSV as people save it: with any usual separator, and with anything above the header.

use anyhow::{anyhow, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};
use serde_json::Value;

use super::{Record, normal};

/// The last wins a tie.
const SEPARATORS: [u8; 4] = *b"|\t;,";

/// Titles, notes and Excel's `sep=;` may stand in so many lines above the header.
const MOST_LINES_ABOVE: usize = 100;

const MOST_HEADER_BYTES: usize = 64 << 10;

pub(super) struct Table {
    pub(super) separator: char,
    pub(super) records: Vec<Record>,
}

struct Header {
    /// The bytes of the text up to its end.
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

/// The first line with the most of the wanted columns. Failing that, the one with the most names serves to word the error.
fn header(text: &str, count_wanted: impl Fn(&[String]) -> usize) -> Option<Header> {
    let line_starts = [0]
        .into_iter()
        .chain(text.match_indices('\n').map(|(place, _)| place + 1));
    let starts: Vec<usize> = line_starts.take(MOST_LINES_ABOVE + 1).collect();
    let candidates = starts.into_iter().rev().flat_map(|start| {
        SEPARATORS.into_iter().filter_map(move |separator| {
            let mut reader = reader(
                &text[start..text.floor_char_boundary(start + MOST_HEADER_BYTES)],
                separator,
            );
            let names = reader.records().next()?.ok()?.iter().map(normal).collect();
            Some(Header {
                end: start + reader.position().byte() as usize,
                separator,
                names,
            })
        })
    });
    candidates.max_by_key(|header| {
        let filled = header.names.iter().filter(|name| !name.is_empty()).count();
        (count_wanted(&header.names), filled.min(2))
    })
}

/// The reader takes any quotes as they come, so one that is left open would swallow the rows after it.
fn has_sound_quotes(mut written: &str, cells: &StringRecord) -> bool {
    for cell in cells {
        let rest = if written.starts_with('"') {
            // Spaces after the closing quote count as part of the cell.
            let requoted = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
            let trimmed = cell.trim_end_matches(' ');
            let rest = written
                .strip_prefix(&requoted(cell))
                .or_else(|| written.strip_prefix(&requoted(trimmed)));
            rest.map(|rest| rest.trim_start_matches(' '))
        } else {
            written.strip_prefix(cell)
        };
        let Some(rest) = rest else { return false };
        written = rest.get(1..).unwrap_or_default();
    }
    true
}

/// `count_wanted` says how many of the columns that are looked for are among some names.
pub(super) fn read(text: &str, count_wanted: impl Fn(&[String]) -> usize) -> anyhow::Result<Table> {
    let Header {
        end,
        separator,
        names,
    } = header(text, count_wanted).ok_or_else(|| anyhow!("there are no rows"))?;
    let (above, body) = text.split_at(end);
    let lines_above = above.matches('\n').count();
    let mut records = Vec::new();
    for cells in reader(body, separator).into_records() {
        let cells = cells?;
        // The position is that of the end of the row before, and blank lines may follow it.
        let (byte, line) = cells
            .position()
            .map_or((0, 0), |position| (position.byte(), position.line()));
        let after_the_last = body.get(byte as usize..).unwrap_or_default();
        let written = after_the_last.trim_start_matches('\n');
        let line = lines_above + line as usize + (after_the_last.len() - written.len());
        ensure!(
            has_sound_quotes(written, &cells),
            "line {line}: a cell opens with a quote, and is not closed by one; write a quote inside a cell as \"\""
        );
        let texts: Vec<&str> = cells.iter().map(str::trim).collect();
        let Some(last_filled) = texts.iter().rposition(|text| !text.is_empty()) else {
            continue;
        };
        if last_filled >= names.len() || texts.len() < names.len() {
            bail!(
                "line {line}: it has {} cells, and the header {}; check its quotes",
                texts.len(),
                names.len()
            );
        }
        records.push(Record {
            line,
            members: names
                .iter()
                .cloned()
                .zip(texts.into_iter().map(Value::from))
                .collect(),
        });
    }
    Ok(Table {
        separator: separator.into(),
        records,
    })
}
