//! The disk cache reads nothing but what it would have written. An input is a file's name, a line
//! break and the file's contents.

use std::fs;
use std::path::Path;

use reflexd_kv_store::entry;

/// An entry's header holds the format's name and the checksum.
const HEADER_BYTES: usize = 64;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let mut seeds = Vec::new();
    for ending in ["0+32.page", "4096+32.window", "105+9.state"] {
        let name = format!("{:032x}-{:032x}-{ending}", 7, u128::MAX);
        let contents = write_entry(folder.path(), &name, b"keys and values");
        seeds.push([name.as_bytes(), b"\n", &contents].concat());
    }
    seeds
}

/// Has the cache write an entry, and returns the file's contents.
fn write_entry(folder: &Path, name: &str, payload: &[u8]) -> Vec<u8> {
    let path = folder.join(name);
    let block = entry::parse_name(name).unwrap();
    entry::write(&path, &block, payload).unwrap();
    fs::read(path).unwrap()
}

/// Returns whether the name was that of an entry.
pub(crate) fn check(input: &[u8]) -> bool {
    let Some(line_break) = input.iter().position(|&byte| byte == b'\n') else {
        return false;
    };
    let name = String::from_utf8_lossy(&input[..line_break]);
    let contents = &input[line_break + 1..];
    let Some(block) = entry::parse_name(&name) else {
        return false;
    };
    assert_eq!(entry::name(&block), name);

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("found");
    fs::write(&path, contents).unwrap();
    let payload = contents.get(HEADER_BYTES..).unwrap_or_default();
    let mut read_back = vec![0; payload.len()];
    let is_accepted = entry::read(&path, &block, &mut read_back).is_ok();

    let is_genuine = contents == write_entry(folder.path(), &name, payload);
    assert_eq!(is_accepted, is_genuine);
    if is_accepted {
        assert_eq!(read_back, payload);
    }
    true
}
