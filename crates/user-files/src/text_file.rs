//! Text as people save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};
use serde_json::Value;

/// Without a byte order mark, and with Unix line ends.
pub fn read(path: &Path) -> anyhow::Result<String> {
    read_start(path, u64::MAX)
}

/// The same, of no more than so many bytes.
pub fn read_start(path: &Path, most_bytes: u64) -> anyhow::Result<String> {
    ensure!(
        !path.is_dir(),
        "this is a folder, where a file is wanted; MODEL may be in the wrong place"
    );
    let mut bytes = Vec::new();
    if File::open(path)?.take(most_bytes).read_to_end(&mut bytes)? as u64 == most_bytes {
        let cut_character = bytes
            .utf8_chunks()
            .last()
            .map_or(0, |last| last.invalid().len());
        bytes.truncate(bytes.len() - cut_character);
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        anyhow!(
            "line {}: this is not UTF-8; save the file as that",
            before.split(|&byte| byte == b'\n').count()
        )
    })?;
    // UTF-16 without a byte order mark would pass for UTF-8.
    ensure!(
        !text.bytes().take(2).any(|byte| byte == 0),
        "it has NUL bytes, so it is not UTF-8 text; save the file as that"
    );
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// One JSON value or several, each with the number of the line on which it starts.
pub fn json_values(text: &str) -> anyhow::Result<Vec<(usize, Value)>> {
    let (mut reader, mut values) = (
        serde_json::Deserializer::from_str(text).into_iter(),
        Vec::new(),
    );
    let (mut line, mut counted) = (1, 0);
    loop {
        let start = text.len() - text[reader.byte_offset()..].trim_start().len();
        line += text[std::mem::replace(&mut counted, start)..start]
            .matches('\n')
            .count();
        let Some(value) = reader.next() else {
            return Ok(values);
        };
        values.push((
            line,
            value.map_err(|error| anyhow!("this is not JSON: {error}"))?,
        ));
    }
}
