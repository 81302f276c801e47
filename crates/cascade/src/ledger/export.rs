//! Writes a ledger's entries as JSON lines.

use std::io::{self, Write};

use reflexd_database::StoreError;
use serde_json::Value;

use super::reader::{LedgerReader, TIME_CONDITION, row_to_json};

impl LedgerReader {
    /// Writes a line for each entry. The outer error is the ledger's, and the inner one the
    /// output's.
    pub fn export_entries(&self, out: &mut impl Write) -> Result<io::Result<()>, StoreError> {
        self.write_entries(out).map_err(|error| self.error(error))
    }

    fn write_entries(&self, out: &mut impl Write) -> rusqlite::Result<io::Result<()>> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT * FROM decisions WHERE {TIME_CONDITION} AND {key_condition} ORDER BY rowid"
        );
        let mut statement = self.connection.prepare(&query)?;
        for entry in statement.query_map(self.filter_values(), row_to_json)? {
            if let Err(error) = writeln!(out, "{}", Value::Object(entry?)) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }
}
