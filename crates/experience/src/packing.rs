//! Stores a step's record so that a run grows with its length, and not with the square.
//!
//! As in a video, most records are kept as their difference from an earlier one, and a keyframe
//! stands alone. A keyframe is kept as [`chunks`], so what it repeats of earlier keyframes and of
//! other runs is stored once too. A difference never refers to another run, so any run can be
//! deleted.

use rusqlite::{Connection, OptionalExtension, params};

use crate::chunks;
use crate::compression::{decompress, difference};
use crate::format::damaged;

/// To read a record takes each difference since its keyframe, so their number is bounded.
const MAX_DIFFERENCES: usize = 31;

/// Every request waits for the thread that stores records, and that replays a base's differences
/// first. So large records have fewer.
const MAX_REPLAYED_BYTES: usize = 32 << 20;

/// A larger difference may come from a base that is unrelated, while chunks find any repetition.
const MAX_DIFFERENCE_BYTES: usize = 8 << 10;

pub(crate) struct Unpacked {
    step: i64,
    pub(crate) bytes: Vec<u8>,
    /// How many differences lie between its keyframe and it.
    differences: usize,
}

/// `base` is the step of the same run whose record is likely to be closest.
pub(crate) fn store(
    connection: &Connection,
    key: &str,
    step: i64,
    base: Option<i64>,
    bytes: &[u8],
) -> rusqlite::Result<()> {
    let mut insert = connection.prepare_cached("INSERT INTO records VALUES (?, ?, ?)")?;
    // A base that cannot be read is no reason to lose this step too.
    if let Some(base) = base
        && let Ok(Some(earlier)) = load(connection, base, None)
        && earlier.differences < MAX_DIFFERENCES
        && earlier.differences * bytes.len() < MAX_REPLAYED_BYTES
        && let Some(data) = difference(bytes, &earlier.bytes, MAX_DIFFERENCE_BYTES)
    {
        insert.execute(params![step, base, data])?;
    } else {
        let list = chunks::store(connection, key, bytes)?;
        insert.execute(params![step, None::<i64>, list])?;
    }
    Ok(())
}

/// Returns `None` for a step that is unfinished or deleted. `known` is a record that was read
/// before, which saves work if this one builds on it.
pub(crate) fn load(
    connection: &Connection,
    step: i64,
    mut known: Option<Unpacked>,
) -> rusqlite::Result<Option<Unpacked>> {
    let mut select = connection.prepare_cached("SELECT base, data FROM records WHERE step = ?")?;
    let mut differences = Vec::new();
    let mut next = step;
    let mut unpacked = loop {
        if let Some(known) = known.take_if(|known| known.step == next) {
            break known;
        }
        let row = select.query_row([next], |row| <(Option<i64>, Vec<u8>)>::try_from(row));
        match row.optional()? {
            None if next == step => return Ok(None),
            Some((Some(base), data)) if differences.len() < MAX_DIFFERENCES => {
                differences.push(data);
                next = base;
            }
            Some((None, list)) => {
                break Unpacked {
                    step: next,
                    bytes: chunks::load(connection, &list)?,
                    differences: 0,
                };
            }
            _ => return Err(damaged("a record has lost its keyframe")),
        }
    };

    for data in differences.iter().rev() {
        unpacked.bytes = decompress(data, &unpacked.bytes)?;
        unpacked.differences += 1;
    }
    unpacked.step = step;
    Ok(Some(unpacked))
}

/// Gives up the chunks of a run that is about to be deleted.
pub(crate) fn release(connection: &Connection, run: i64) -> rusqlite::Result<()> {
    let mut keyframes = connection.prepare_cached(
        "SELECT data FROM steps JOIN records ON step = id WHERE run = ? AND base ISNULL",
    )?;
    for list in keyframes.query_map([run], |row| row.get::<_, Vec<u8>>(0))? {
        chunks::release(connection, &list?)?;
    }
    Ok(())
}
