//! What recall came to for a run: its row in the file, and its place in the prompt.

use reflexd_chat::{Conversation, Privacy, RecallReport};
use rusqlite::{Connection, OptionalExtension, params};
use serde_json::{Value, json};

use crate::cue::{is_aside, opening_position, request_position};
use crate::format::{damaged, stored_privacy};

#[derive(Clone)]
pub struct Briefing {
    pub report: RecallReport,
    /// The text that the prompt gets, with its frame.
    pub notes: Option<String>,
    pub(crate) anchor: i64,
    pub(crate) salt: String,
    /// The highest of the request and the runs that the curator has read.
    pub(crate) privacy: Privacy,
}

impl Briefing {
    pub(crate) fn without_notes(report: impl Into<RecallReport>) -> Self {
        Self {
            report: report.into(),
            notes: None,
            anchor: 0,
            salt: String::new(),
            privacy: Privacy::Open,
        }
    }

    /// Puts the notes at the end of the request that they were written for. So all that other runs
    /// share stays cached, and so does each turn of this one. Returns whether they had a place.
    pub fn add_to(&self, conversation: &mut Conversation) -> bool {
        let (Some(notes), Some(position)) = (&self.notes, self.position_in(conversation)) else {
            return false;
        };
        let text = &mut conversation.messages[position].text;
        *text += "\n\n";
        *text += notes;
        true
    }

    /// A history that was rewritten has lost that request, and its opening takes the notes.
    fn position_in(&self, conversation: &Conversation) -> Option<usize> {
        let messages = &conversation.messages;
        match request_position(messages, self.anchor) {
            None if is_aside(conversation) => None,
            None => opening_position(messages),
            found => found,
        }
    }

    /// The report names only the sources that still exist.
    pub(crate) fn load(connection: &Connection, run: i64) -> rusqlite::Result<Option<Self>> {
        let mut select = connection.prepare_cached("SELECT * FROM briefings WHERE run = ?")?;
        let found = select.query_row([run], |row| {
            let status = Value::String(row.get("status")?);
            Ok(Self {
                report: RecallReport {
                    status: serde_json::from_value(status).map_err(damaged)?,
                    runs: source_names(connection, run)?,
                    curator: row.get("curator")?,
                    cost_usd: row.get("cost_usd")?,
                    cause: row.get("cause")?,
                },
                notes: row.get("notes")?,
                anchor: row.get("anchor")?,
                salt: row.get("salt")?,
                privacy: stored_privacy(row.get("privacy")?),
            })
        });
        found.optional()
    }

    /// Does nothing if the run has been deleted, or if another server has briefed it first.
    pub(crate) fn store(
        &self,
        connection: &Connection,
        run: i64,
        sources: &[i64],
    ) -> rusqlite::Result<()> {
        let mut insert = connection.prepare_cached(
            "INSERT INTO briefings SELECT id, ?, ?, ?, ?, ?, ?, ?, ? FROM runs WHERE id = ?
            ON CONFLICT DO NOTHING",
        )?;
        let added = insert.execute(params![
            json!(self.report.status).as_str(),
            self.report.curator,
            self.report.cost_usd,
            self.report.cause,
            self.notes,
            self.anchor,
            self.salt,
            self.privacy as i64,
            run,
        ])?;
        if added == 0 {
            return Ok(());
        }
        for (rank, &source) in (0..).zip(sources) {
            connection.execute("INSERT INTO sources VALUES (?, ?, ?)", [run, rank, source])?;
        }
        // The run's replies may repeat what its notes say.
        let raise = "UPDATE runs SET privacy = max(privacy, ?) WHERE id = ?";
        connection.execute(raise, [self.privacy as i64, run])?;
        Ok(())
    }
}

fn source_names(connection: &Connection, run: i64) -> rusqlite::Result<Vec<String>> {
    let mut select = connection.prepare_cached(
        "SELECT name FROM sources CROSS JOIN runs ON id = run WHERE briefing = ? ORDER BY rank",
    )?;
    select.query_map([run], |row| row.get(0))?.collect()
}
