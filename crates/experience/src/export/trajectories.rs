//! The requests and replies as they were sent, by the ledger's conversations.

use std::io::Write;

use jiff::civil::Date;
use serde_json::json;

use super::ExportError;
use crate::reader::{RunReader, read_step};
use crate::transcript::parsed;

impl RunReader {
    /// Writes a line for each conversation that has a turn on or after `since`.
    pub fn export_trajectories(
        &self,
        since: Option<Date>,
        key: Option<&str>,
        out: &mut impl Write,
    ) -> Result<(), ExportError> {
        let query = "SELECT conversation, key FROM steps JOIN runs ON runs.id = run
            WHERE (?1 ISNULL OR date(time / 1000, 'unixepoch') >= ?1) AND (?2 ISNULL OR key = ?2)
                AND outcome != 'unfinished'
            GROUP BY conversation, key ORDER BY min(steps.id)";
        let values = (since.map(|day| day.to_string()), key);
        let conversations: Vec<(String, String)> =
            self.query_all(query, values, |row| row.try_into())?;
        for (conversation, key) in conversations {
            self.write_conversation(&conversation, &key, out)?;
        }
        Ok(())
    }

    /// This goes a turn at a time, since a conversation can be far larger than memory.
    fn write_conversation(
        &self,
        conversation: &str,
        key: &str,
        out: &mut impl Write,
    ) -> Result<(), ExportError> {
        let query = "SELECT steps.* FROM steps CROSS JOIN runs ON runs.id = run
            WHERE conversation = ? AND key = ? ORDER BY steps.id";
        let steps = self.query_all(query, [conversation, key], read_step)?;

        write!(out, r#"{{"conversation":{},"turns":["#, json!(conversation))?;
        let mut separator = "";
        for step in steps {
            let Some(record) = self.record(&step)? else {
                continue;
            };
            let turn = json!({
                "request": step.request,
                "time": step.time,
                "path": step.path,
                "body": parsed(&record.body),
                "reply": parsed(&record.reply),
                "key": key,
            });
            write!(out, "{separator}{turn}")?;
            separator = ",";
        }
        Ok(writeln!(out, "]}}")?)
    }
}
