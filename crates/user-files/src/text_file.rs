//! Reads text as people save it, from any editor.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};
use serde_json::Value;

/// Returns the text without a byte order mark, and with Unix line ends.
pub fn read(path: &Path) -> anyhow::Result<String> {
    read_start(path, u64::MAX)
}

/// Does what `read` does, but stops at the last whole character within `max_bytes`.
pub fn read_start(path: &Path, max_bytes: u64) -> anyhow::Result<String> {
    ensure!(
        !path.is_dir(),
        "this is a folder, where a file is wanted; MODEL may be in the wrong place"
    );
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes).read_to_end(&mut bytes)?;
    if bytes.len() as u64 == max_bytes {
        let partial_character = bytes
            .utf8_chunks()
            .last()
            .map_or(0, |last| last.invalid().len());
        bytes.truncate(bytes.len() - partial_character);
    }

    let text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        anyhow!("line {line}: this is not UTF-8; save the file as that")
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

/// Parses one JSON value or several. Each comes with the number of the line on which it starts.
pub fn json_values(text: &str) -> anyhow::Result<Vec<(usize, Value)>> {
    let mut reader = serde_json::Deserializer::from_str(text).into_iter();
    let mut values = Vec::new();
    let mut line = 1;
    let mut previous_start = 0;
    loop {
        let rest = text[reader.byte_offset()..].trim_start();
        let start = text.len() - rest.len();
        line += text[previous_start..start].matches('\n').count();
        previous_start = start;

        let Some(value) = reader.next() else {
            return Ok(values);
        };
        let value = value.map_err(|error| anyhow!("this is not JSON: {error}"))?;
        values.push((line, value));
    }
}
