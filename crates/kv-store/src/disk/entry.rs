//! The file of one block. Its name says which block it is, and its checksum covers that name.
//!
//! The file holds `MAGIC`, which ends with the format's version, then the BLAKE3 hash of the name
//! and the block's bytes, and then those bytes.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use reflexd_kv_block::{Block, BlockHash, Pool};
use rustix::fs::OFlags;

use super::layout::create_private_file;

const MAGIC: &[u8; 32] = b"reflexd cache entry, format 1\n\0\0";
pub(super) const HEADER_BYTES: usize = MAGIC.len() + blake3::OUT_LEN;

fn extension(pool: Pool) -> &'static str {
    match pool {
        Pool::Pages => "page",
        Pool::Windows => "window",
        Pool::States => "state",
    }
}

/// The name of a block's file.
pub fn name(block: &Block) -> String {
    format!(
        "{:032x}-{:032x}-{}+{}.{}",
        block.parent_hash.0,
        block.hash.0,
        block.start,
        block.num_tokens,
        extension(block.pool)
    )
}

/// The block whose file has exactly this name, if there is one.
pub fn parse_name(file_name: &str) -> Option<Block> {
    let mut parts = file_name.split(['-', '+', '.']);
    let parent_hash = parse_hash(parts.next()?)?;
    let hash = parse_hash(parts.next()?)?;
    let start = parts.next()?.parse().ok()?;
    let num_tokens = parts.next()?.parse().ok()?;
    let pool = parse_extension(parts.next()?)?;

    let block = Block {
        parent_hash,
        pool,
        num_tokens,
        hash,
        start,
    };
    // This refuses other spellings of the same block, such as one with leading zeros.
    (name(&block) == file_name).then_some(block)
}

fn parse_hash(hex: &str) -> Option<BlockHash> {
    u128::from_str_radix(hex, 16).ok().map(BlockHash)
}

fn parse_extension(text: &str) -> Option<Pool> {
    [Pool::Pages, Pool::Windows, Pool::States]
        .into_iter()
        .find(|&pool| extension(pool) == text)
}

fn header(block: &Block, bytes: &[u8]) -> Vec<u8> {
    let checksum = blake3::Hasher::new()
        .update(name(block).as_bytes())
        .update(bytes)
        .finalize();
    [&MAGIC[..], checksum.as_bytes()].concat()
}

/// If a link or a pipe has taken an entry's place, this neither follows it nor waits for it.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    OpenOptions::new()
        .read(true)
        .custom_flags(flags.bits().cast_signed())
        .open(path)
}

/// Writes a new file. It needs no `fsync`, since one that a power cut has spoilt fails its
/// checksum.
pub fn write(path: &Path, block: &Block, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_private_file(path)?;
    file.write_all(&header(block, bytes))?;
    file.write_all(bytes)
}

/// Fills `bytes` from a file. Fails unless the file is this block's, is of that length and is
/// undamaged.
pub fn read(path: &Path, block: &Block, bytes: &mut [u8]) -> io::Result<()> {
    let mut file = open(path)?;
    if file.metadata()?.len() != (HEADER_BYTES + bytes.len()) as u64 {
        return Err(io::Error::other("its length is wrong"));
    }

    let mut stored_header = [0; HEADER_BYTES];
    file.read_exact(&mut stored_header)?;
    file.read_exact(bytes)?;
    if stored_header[..] != header(block, bytes) {
        return Err(io::Error::other("its checksum or its format is wrong"));
    }
    Ok(())
}
