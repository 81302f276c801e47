//! Text as people save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};

/// Without a byte order mark, and with Unix line ends.
pub(crate) fn read(path: &Path) -> anyhow::Result<String> {
    read_start(path, u64::MAX)
}

/// The same, of no more than so many bytes.
pub(crate) fn read_start(path: &Path, most_bytes: u64) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(most_bytes).read_to_end(&mut bytes)? as u64 == most_bytes {
        let cut_character = bytes.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        bytes.truncate(bytes.len() - cut_character);
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        anyhow!("line {}: this is not UTF-8; save the file as that", before.split(|&byte| byte == b'\n').count())
    })?;
    // UTF-16 without a byte order mark would pass for UTF-8.
    ensure!(
        !text.bytes().take(2).any(|byte| byte == 0),
        "it has NUL bytes, so it is not UTF-8 text; save the file as that"
    );
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
