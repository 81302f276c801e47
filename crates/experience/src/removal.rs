//! Deletes runs. Every deletion goes through `delete`.

use rusqlite::{Connection, OptionalExtension};

use crate::packing;

/// Pruning takes this many runs at a time, so that no request waits long behind it.
const PRUNED_AT_ONCE: u32 = 64;

/// Returns whether the key had such a run.
pub(crate) fn delete_named(
    connection: &Connection,
    key: &str,
    name: &str,
) -> rusqlite::Result<bool> {
    let query = "SELECT id FROM runs WHERE name = ? AND key = ?";
    let found = connection.query_row(query, [name, key], |row| row.get(0));
    let Some(run) = found.optional()? else {
        return Ok(false);
    };
    delete(connection, run)?;
    Ok(true)
}

/// Deletes some of the runs that have not changed since `time`, and returns how many.
pub(crate) fn delete_some_before(connection: &Connection, time: i64) -> rusqlite::Result<usize> {
    let mut select = connection.prepare("SELECT id FROM runs WHERE updated < ? LIMIT ?")?;
    let runs = select.query_map((time, PRUNED_AT_ONCE), |row| row.get(0))?;
    let runs: Vec<i64> = runs.collect::<Result<_, _>>()?;
    for &run in &runs {
        delete(connection, run)?;
    }
    Ok(runs.len())
}

fn delete(connection: &Connection, run: i64) -> rusqlite::Result<()> {
    packing::release(connection, run)?;
    connection.execute("DELETE FROM runs WHERE id = ?", [run])?;
    Ok(())
}
