//! Stores bytes as chunks that all runs of one key share. Chunks are cut by their content, so a
//! change early in a request moves none of the later cuts.

use fastcdc::v2020::FastCDC;
use rusqlite::{Connection, OptionalExtension, params};
use tracing::warn;

use crate::compression::{compress, decompress};
use crate::format::{damaged, unstorable};

/// Smaller chunks compress worse, and larger ones are shared less often.
const MIN_BYTES: usize = 256;
const AVERAGE_BYTES: usize = 1024;
const MAX_BYTES: usize = 8192;

const HASH_BYTES: usize = 16;

/// Returns the list by which `load` and `release` find the chunks.
pub(crate) fn store(connection: &Connection, key: &str, bytes: &[u8]) -> rusqlite::Result<Vec<u8>> {
    let mut reuse = connection
        .prepare_cached("UPDATE chunks SET uses = uses + 1 WHERE hash = ? RETURNING id")?;
    let mut insert =
        connection.prepare_cached("INSERT INTO chunks (hash, uses, data) VALUES (?, 1, ?)")?;

    // With the key in the hash, neither a write's speed nor a deletion involves another key's text.
    let owner = blake3::hash(key.as_bytes());
    let mut ids = Vec::new();
    for cut in FastCDC::new(bytes, MIN_BYTES, AVERAGE_BYTES, MAX_BYTES) {
        let chunk = &bytes[cut.offset..cut.offset + cut.length];
        let hash = blake3::keyed_hash(owner.as_bytes(), chunk);
        let hash = &hash.as_bytes()[..HASH_BYTES];
        let id = match reuse.query_row([hash], |row| row.get(0)).optional()? {
            Some(id) => id,
            None => insert.insert(params![hash, compress(chunk)?])?,
        };
        ids.push(id);
    }
    encode_list(&ids)
}

pub(crate) fn load(connection: &Connection, list: &[u8]) -> rusqlite::Result<Vec<u8>> {
    let mut select = connection.prepare_cached("SELECT data FROM chunks WHERE id = ?")?;
    let mut bytes = Vec::new();
    for id in decode_list(list)? {
        let packed: Option<Vec<u8>> = select.query_row([id], |row| row.get(0)).optional()?;
        let packed = packed.ok_or_else(|| damaged("a chunk is missing"))?;
        bytes.extend(decompress(&packed, &[])?);
    }
    Ok(bytes)
}

/// Deletes the chunks that no other list has.
pub(crate) fn release(connection: &Connection, list: &[u8]) -> rusqlite::Result<()> {
    let mut delete = connection.prepare_cached("DELETE FROM chunks WHERE id = ? AND uses = 1")?;
    let mut count = connection.prepare_cached("UPDATE chunks SET uses = uses - 1 WHERE id = ?")?;
    // A run must be deletable even if it is damaged, or it would hold up all pruning.
    let Ok(ids) = decode_list(list) else {
        warn!("a deleted run was damaged, so pieces of its text may stay in the file");
        return Ok(());
    };
    for id in ids {
        delete.execute([id])?;
        count.execute([id])?;
    }
    Ok(())
}

/// Most ids follow the one before, so their differences compress to almost nothing.
fn encode_list(ids: &[i64]) -> rusqlite::Result<Vec<u8>> {
    let mut differences = Vec::new();
    let mut previous = 0;
    for &id in ids {
        differences.push(id.wrapping_sub(previous));
        previous = id;
    }
    compress(&serde_json::to_vec(&differences).map_err(unstorable)?)
}

fn decode_list(list: &[u8]) -> rusqlite::Result<Vec<i64>> {
    let mut ids: Vec<i64> = serde_json::from_slice(&decompress(list, &[])?).map_err(damaged)?;
    let mut previous = 0;
    for id in &mut ids {
        *id = id.wrapping_add(previous);
        previous = *id;
    }
    Ok(ids)
}
