//! Writes a ledger's entries and trajectories as JSON lines. In each result, the outer error is
//! the ledger's and the inner one is the output's.

use std::io::{self, Write};

use reflexd_database::StoreError;
use serde_json::{Map, Value, json};

use super::reader::{LedgerReader, TIME_CONDITION, row_to_json};

impl LedgerReader {
    /// Writes a line for each entry.
    pub fn export_entries(&self, out: &mut impl Write) -> Result<io::Result<()>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT * FROM decisions WHERE {TIME_CONDITION} AND {key_condition} ORDER BY rowid"
        );
        self.write_rows(&query, |entry| writeln!(out, "{}", Value::Object(entry)))
            .map_err(|error| self.error(error))
    }

    /// Writes a line for each conversation. It goes a turn at a time, since a conversation can be
    /// far larger than memory.
    pub fn export_trajectories(&self, out: &mut impl Write) -> Result<io::Result<()>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT trajectories.* FROM
                (SELECT conversation AS name, min(rowid) AS start FROM trajectories
                    WHERE {TIME_CONDITION} AND {key_condition} GROUP BY name)
            JOIN trajectories ON conversation = name AND {key_condition}
            ORDER BY start, trajectories.rowid"
        );

        let mut writer = ConversationWriter { out, current: None };
        let written = self
            .write_rows(&query, |turn| writer.write_turn(turn))
            .map_err(|error| self.error(error))?;
        if written.is_err() {
            return Ok(written);
        }
        Ok(writer.end_conversation())
    }

    fn write_rows(
        &self,
        query: &str,
        mut write: impl FnMut(Map<String, Value>) -> io::Result<()>,
    ) -> rusqlite::Result<io::Result<()>> {
        let mut statement = self.connection.prepare(query)?;
        for row in statement.query_map(self.filter_values(), row_to_json)? {
            if let Err(error) = write(row?) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }
}

/// Joins consecutive turns of one conversation into one line.
struct ConversationWriter<W> {
    out: W,
    /// The id of the conversation whose line is unfinished.
    current: Option<Value>,
}

impl<W: Write> ConversationWriter<W> {
    fn write_turn(&mut self, mut turn: Map<String, Value>) -> io::Result<()> {
        let conversation = turn.shift_remove("conversation");
        if conversation == self.current {
            write!(self.out, ",")?;
        } else {
            self.end_conversation()?;
            let id = json!(conversation);
            write!(self.out, r#"{{"conversation":{id},"turns":["#)?;
            self.current = conversation;
        }

        // These columns hold JSON as text, which is written as nested values.
        for column in ["body", "reply"] {
            if let Some(cell) = turn.get_mut(column)
                && let Some(text) = cell.as_str()
                && let Ok(parsed) = serde_json::from_str(text)
            {
                *cell = parsed;
            }
        }
        write!(self.out, "{}", Value::Object(turn))
    }

    fn end_conversation(&mut self) -> io::Result<()> {
        if self.current.take().is_some() {
            writeln!(self.out, "]}}")?;
        }
        Ok(())
    }
}
