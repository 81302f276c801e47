//! Finds the run that a request belongs to.
//!
//! A run without a name is one path through a conversation. A reply is *open* until its run goes on
//! with another prompt, and a request joins a run by carrying on an open reply. So each of several
//! rollouts with the same history takes a run of its own.

use rusqlite::{Connection, OptionalExtension, Row, named_params};

use crate::arrival::Head;
use crate::history::History;

/// A request that comes again after this long is a new attempt, and no retry.
const RETRY_WINDOW_MS: i64 = 30 * 60 * 1000;

/// Of the steps with one prompt or reply, only the newest are looked at. A probe or a trainer may
/// have left any number, but no server has this many under way by default.
const MAX_CANDIDATES: usize = 2048;

/// The SQL condition that a request without a name may join a run.
const MAY_JOIN: &str = "runs.key = :key AND NOT runs.is_named
    AND (:task ISNULL OR runs.task ISNULL OR runs.task = :task)";

/// The SQL condition that a step may still be sent again.
const MAY_BE_RETRIED: &str = "runs.reward ISNULL AND steps.time > :since
    AND steps.id = (SELECT max(id) FROM steps AS later WHERE later.run = runs.id)";

pub(crate) struct Place {
    pub(crate) run: i64,
    pub(crate) parent: Option<i64>,
    pub(crate) parent_choice: Option<i64>,
    /// The step whose reply the client did not take.
    pub(crate) supersedes: Option<i64>,
}

/// A place, with one more fact that the query has found.
type Found = Option<(Place, bool)>;

fn read(row: &Row<'_>) -> rusqlite::Result<(Place, bool)> {
    let place = Place {
        run: row.get(0)?,
        parent: row.get(1)?,
        parent_choice: row.get(2)?,
        supersedes: row.get(3)?,
    };
    Ok((place, row.get(4)?))
}

/// Returns `None` if the request starts a run.
pub(crate) fn find(connection: &Connection, head: &Head) -> rusqlite::Result<Option<Place>> {
    let Some(history) = &head.history else {
        return match &head.names.run {
            Some(name) => in_named_run(connection, head, name, &[]),
            None => Ok(None),
        };
    };
    match &head.names.run {
        Some(name) => in_named_run(connection, head, name, &history.last_reply),
        None => by_history(connection, head, history),
    }
}

fn in_named_run(
    connection: &Connection,
    head: &Head,
    name: &str,
    last_reply: &[i64],
) -> rusqlite::Result<Option<Place>> {
    let mut by_name =
        connection.prepare_cached("SELECT id FROM runs WHERE name = ? AND key = ?")?;
    let found = by_name.query_row([name, &head.key], |row| row.get(0));
    let Some(run) = found.optional()? else {
        return Ok(None);
    };

    let mut by_reply = connection.prepare_cached(
        "SELECT run, id, choice, NULL, true FROM steps CROSS JOIN replies ON step = id
        WHERE run = ? AND hash = ? ORDER BY id DESC LIMIT 1",
    )?;
    for &hash in last_reply {
        if let Some((place, _)) = by_reply.query_row([run, hash], read).optional()? {
            return Ok(Some(place));
        }
    }
    Ok(Some(Place {
        run,
        parent: None,
        parent_choice: None,
        supersedes: None,
    }))
}

fn by_history(
    connection: &Connection,
    head: &Head,
    history: &History,
) -> rusqlite::Result<Option<Place>> {
    let repeated = match same_request(connection, head, history.prompt())? {
        Some((place, true)) => return Ok(Some(place)),
        Some((place, false)) => Some(place),
        None => None,
    };

    // An answered request that comes again may be another rollout's, so an open reply goes first.
    for (level, &hash) in history.last_reply.iter().enumerate() {
        let fits_any_reply = level + 1 == history.last_reply.len();
        match reply_to_carry_on(connection, head, hash, fits_any_reply)? {
            Some((place, true)) => return Ok(Some(place)),
            Some((_, false)) if repeated.is_some() => break,
            Some((_, false)) => return run_taken_by_a_retry(connection, head, hash),
            None => {}
        }
    }
    Ok(repeated)
}

/// Finds a run that ends with this very request, and says whether that went unanswered. A first
/// turn that was answered does not count, since every rollout starts with one.
fn same_request(connection: &Connection, head: &Head, prompt: i64) -> rusqlite::Result<Found> {
    let query = format!(
        "SELECT run, parent, parent_choice, steps.id,
            outcome IN ('failed', 'cancelled') AS is_unanswered
        FROM (SELECT * FROM steps WHERE prompt = :prompt ORDER BY id DESC LIMIT {MAX_CANDIDATES})
            AS steps CROSS JOIN runs ON runs.id = run
        WHERE {MAY_JOIN} AND {MAY_BE_RETRIED}
            AND (parent NOTNULL OR is_unanswered AND runs.task IS :task)
        ORDER BY is_unanswered DESC, steps.id DESC LIMIT 1"
    );
    let values = named_params! {
        ":prompt": prompt,
        ":key": head.key,
        ":task": head.names.task,
        ":since": head.time.saturating_sub(RETRY_WINDOW_MS),
    };
    let mut statement = connection.prepare_cached(&query)?;
    statement.query_row(values, read).optional()
}

/// The SQL table of the newest replies with a hash.
fn newest_replies() -> String {
    format!("(SELECT * FROM replies WHERE hash = :hash ORDER BY step DESC LIMIT {MAX_CANDIDATES})")
}

/// Finds the likeliest reply with this hash, and says whether it is open. A rollout that has been
/// scored, or that began long ago, has probably ended. So it is not taken at all on the strength of
/// a hash that fits any reply.
fn reply_to_carry_on(
    connection: &Connection,
    head: &Head,
    hash: i64,
    fits_any_reply: bool,
) -> rusqlite::Result<Found> {
    let replies = newest_replies();
    let query = format!(
        "SELECT run, steps.id, choice, NULL,
            prompt IS (SELECT prompt FROM steps AS latest
                WHERE latest.run = runs.id AND latest.outcome IN ('unfinished', 'answered')
                    AND latest.prompt NOTNULL
                ORDER BY latest.id DESC LIMIT 1) AS is_open
        FROM {replies} CROSS JOIN steps ON steps.id = step CROSS JOIN runs ON runs.id = run
        WHERE {MAY_JOIN} AND (NOT :fits_any_reply OR reward ISNULL AND steps.time > :since)
        ORDER BY is_open DESC, runs.task IS :task DESC, reward ISNULL DESC, steps.id DESC LIMIT 1"
    );
    let values = named_params! {
        ":hash": hash,
        ":key": head.key,
        ":task": head.names.task,
        ":fits_any_reply": fits_any_reply,
        ":since": head.time.saturating_sub(RETRY_WINDOW_MS),
    };
    let mut statement = connection.prepare_cached(&query)?;
    statement.query_row(values, read).optional()
}

/// A retry can take the open reply of another rollout, which then finds none. That shows in two
/// runs having the same request, and the first of those is the one that its client has given up.
fn run_taken_by_a_retry(
    connection: &Connection,
    head: &Head,
    hash: i64,
) -> rusqlite::Result<Option<Place>> {
    let replies = newest_replies();
    let query = format!(
        "SELECT runs.id, steps.parent, steps.parent_choice, steps.id, true
        FROM {replies} CROSS JOIN steps AS earlier ON earlier.id = step
            CROSS JOIN runs ON runs.id = earlier.run
            CROSS JOIN steps ON steps.run = runs.id AND steps.parent = earlier.id
        WHERE {MAY_JOIN} AND {MAY_BE_RETRIED}
            AND EXISTS (SELECT 1 FROM steps AS retry
                WHERE retry.prompt = steps.prompt AND retry.id > steps.id)
        LIMIT 1"
    );
    let values = named_params! {
        ":hash": hash,
        ":key": head.key,
        ":task": head.names.task,
        ":since": head.time.saturating_sub(RETRY_WINDOW_MS),
    };
    let mut statement = connection.prepare_cached(&query)?;
    let found = statement.query_row(values, read).optional()?;
    Ok(found.map(|(place, _)| place))
}
