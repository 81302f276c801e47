//! The file of one block. Its name says which, and its checksum covers that name.
//!
//! It holds `MAGIC`, which ends with the format's version, then the BLAKE3 hash of the name and the block's bytes, then those.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use reflexd_engine::{Block, Key, Pool};
use rustix::fs::OFlags;

const MAGIC: &[u8; 32] = b"reflexd cache entry, format 1\n\0\0";
pub(super) const HEADER_BYTES: usize = MAGIC.len() + blake3::OUT_LEN;

const EXTENSIONS: [(Pool, &str); 3] = [
    (Pool::Pages, "page"),
    (Pool::Windows, "window"),
    (Pool::States, "state"),
];

pub fn name(
    Block {
        parent,
        pool,
        tokens,
        key,
        start,
    }: &Block,
) -> String {
    format!(
        "{:032x}-{:032x}-{start}+{tokens}.{}",
        parent.0, key.0, EXTENSIONS[*pool as usize].1
    )
}

pub fn parse_name(text: &str) -> Option<Block> {
    let mut parts = text.split(['-', '+', '.']);
    let mut key = || u128::from_str_radix(parts.next()?, 16).ok().map(Key);
    let (parent, key) = (key()?, key()?);
    let (start, tokens, extension) = (
        parts.next()?.parse().ok()?,
        parts.next()?.parse().ok()?,
        parts.next()?,
    );
    let (pool, _) = EXTENSIONS.into_iter().find(|(_, own)| *own == extension)?;
    Some(Block {
        parent,
        pool,
        tokens,
        key,
        start,
    })
    .filter(|block| name(block) == text)
}

fn header(block: &Block, bytes: &[u8]) -> Vec<u8> {
    let checksum = blake3::Hasher::new()
        .update(name(block).as_bytes())
        .update(bytes)
        .finalize();
    [&MAGIC[..], checksum.as_bytes()].concat()
}

/// Neither a link nor a pipe that has taken an entry's place is followed or waited for.
pub(super) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed())
        .open(path)
}

pub(super) fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

/// There is no `fsync`: a file that a power cut has spoilt fails its checksum.
pub fn write(path: &Path, block: &Block, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_private(path)?;
    file.write_all(&header(block, bytes))?;
    file.write_all(bytes)
}

pub fn read(path: &Path, block: &Block, bytes: &mut [u8]) -> io::Result<()> {
    let (mut file, mut stored) = (open(path)?, [0; HEADER_BYTES]);
    if file.metadata()?.len() != (HEADER_BYTES + bytes.len()) as u64 {
        return Err(io::Error::other("its length is wrong"));
    }
    file.read_exact(&mut stored)?;
    file.read_exact(bytes)?;
    if stored[..] == header(block, bytes) {
        Ok(())
    } else {
        Err(io::Error::other("its checksum or its format is wrong"))
    }
}
