//! Reads what a curator is told of one run.

use reflexd_chat::{Message, Privacy, Role};
use rusqlite::{Connection, named_params};

use super::standing::{Standing, Wanted};
use crate::cue::request_in;
use crate::packing;
use crate::record::Record;

/// A run's subagents may have longer turns than its own, so this many are tried.
const TURNS_TRIED: u32 = 16;

pub(super) struct PastRun {
    pub(super) run: i64,
    pub(super) privacy: Privacy,
    pub(super) request: String,
    /// The messages that followed the request.
    pub(super) course: Vec<Message>,
    pub(super) reward: Option<f64>,
    pub(super) note: Option<String>,
}

impl PastRun {
    /// Returns `None` if the run is gone, or may no longer be recalled. The index can lag behind
    /// the file, so that is decided here, in the transaction that reads the text.
    pub(super) fn load(
        connection: &Connection,
        run: i64,
        wanted: &Wanted,
        barred_tiers: &str,
    ) -> rusqlite::Result<Option<Self>> {
        let snapshot = connection.unchecked_transaction()?;
        let query = format!(
            "SELECT {}, text, note, notes
            FROM runs CROSS JOIN cues ON cues.run = id LEFT JOIN briefings ON briefings.run = id
            WHERE id = :run AND key = :key AND runs.salt = :salt",
            Standing::COLUMNS
        );
        let values = named_params! {
            ":barred_tiers": barred_tiers,
            ":run": run,
            ":key": wanted.owner.key,
            ":salt": wanted.owner.salt,
        };
        let mut select = snapshot.prepare_cached(&query)?;
        let mut rows = select.query(values)?;
        let Some(row) = rows.next()? else {
            return Ok(None);
        };
        let standing = Standing::read(row)?;
        if !wanted.admits(run, &standing) {
            return Ok(None);
        }

        let request: String = row.get("text")?;
        let own_notes: Option<String> = row.get("notes")?;
        let course = course(&snapshot, run, &request, own_notes.as_deref())?;
        Ok(Some(Self {
            run,
            privacy: standing.privacy,
            course,
            request,
            reward: standing.reward,
            note: row.get("note")?,
        }))
    }
}

/// A turn repeats those before it, so the longest that has the request tells the run, however many
/// steps that has. A reward says nothing of the steps after it.
fn course(
    connection: &Connection,
    run: i64,
    request: &str,
    own_notes: Option<&str>,
) -> rusqlite::Result<Vec<Message>> {
    let mut select = connection.prepare_cached(
        "SELECT id FROM (SELECT * FROM steps WHERE run = ?1 ORDER BY id
            LIMIT (SELECT coalesce(scored_steps, -1) FROM runs WHERE id = ?1))
        WHERE outcome = 'answered' AND prompt NOTNULL
        ORDER BY input_tokens DESC, id DESC LIMIT ?2",
    )?;
    let is_request = |each: &Message| each.role == Role::User && request_in(&each.text) == request;
    let mut longest = None;
    for step in select.query_map((run, TURNS_TRIED), |row| row.get(0))? {
        let mut messages = turn(connection, step?, own_notes)?;
        if let Some(position) = messages.iter().position(is_request) {
            return Ok(messages.split_off(position + 1));
        }
        longest.get_or_insert(messages);
    }
    Ok(longest.unwrap_or_default())
}

/// A step's messages with its reply. The run's own notes are taken out, or a run that they drew on
/// would be recalled through them after its deletion.
fn turn(
    connection: &Connection,
    step: i64,
    own_notes: Option<&str>,
) -> rusqlite::Result<Vec<Message>> {
    let Some(unpacked) = packing::load(connection, step, None)? else {
        return Ok(Vec::new());
    };
    let record = Record::from_bytes(&unpacked.bytes)?;
    let mut messages = record.conversation.unwrap_or_default().messages;
    let reply = record.outputs.choices.into_iter().next();
    messages.extend(reply.map(|output| output.message));
    if let Some(notes) = own_notes {
        for message in &mut messages {
            message.text = message.text.replace(notes, "");
        }
    }
    Ok(messages)
}
