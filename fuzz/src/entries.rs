//! The disk cache reads nothing but what it would have written. An input is a file's name, a line break and its contents.

use std::fs;
use std::path::Path;

use reflexd_kv_store::entry;

/// Of the format's name and the checksum.
const HEADER_BYTES: usize = 64;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let seed = |ending: &str| {
        let name = format!("{:032x}-{:032x}-{ending}", 7, u128::MAX);
        [
            name.as_bytes(),
            b"\n",
            &written(folder.path(), &name, b"keys and values"),
        ]
        .concat()
    };
    ["0+32.page", "4096+32.window", "105+9.state"]
        .map(seed)
        .into()
}

fn written(folder: &Path, name: &str, bytes: &[u8]) -> Vec<u8> {
    entry::write(&folder.join(name), &entry::parse_name(name).unwrap(), bytes).unwrap();
    fs::read(folder.join(name)).unwrap()
}

/// Returns whether the name was an entry's.
pub(crate) fn check(input: &[u8]) -> bool {
    let (name, contents) =
        input.split_at(input.iter().position(|&byte| byte == b'\n').unwrap_or(0));
    let (name, contents) = (
        String::from_utf8_lossy(name),
        contents.get(1..).unwrap_or_default(),
    );
    let Some(block) = entry::parse_name(&name) else {
        return false;
    };
    assert_eq!(entry::name(&block), name);

    let (folder, payload) = (
        tempfile::tempdir().unwrap(),
        contents.get(HEADER_BYTES..).unwrap_or_default(),
    );
    let (found, mut read) = (folder.path().join("found"), vec![0; payload.len()]);
    fs::write(&found, contents).unwrap();
    let is_taken = entry::read(&found, &block, &mut read).is_ok();
    assert_eq!(is_taken, contents == written(folder.path(), &name, payload));
    assert!(!is_taken || read == payload);
    true
}
