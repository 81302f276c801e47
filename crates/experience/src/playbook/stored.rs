//! One version of a playbook, as the file has it.

use reflexd_chat::Privacy;
use reflexd_wire::playbooks::Playbook;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Row, ToSql, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::proposal::Change;
use crate::format::{from_json, now, stored_privacy};
use crate::trial::Arm;

/// Clients and stored playbooks depend on these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    /// A model has written it, and nobody has accepted it yet.
    Proposed,
    Candidate,
    Promoted,
    /// It was in force until another was promoted, and a rollback can bring it back.
    Replaced,
    RolledBack,
    Lost,
    /// A later version, or a proposal that builds on it, has taken its place in the test.
    Superseded,
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) arm: Arm,
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(super) status: Status,
    pub(super) reason: Option<String>,
    pub(super) created: i64,
    pub(super) updated: i64,
    pub(super) privacy: Privacy,
    pub(super) base: Option<Arm>,
    pub(super) changes: Vec<Change>,
    pub(super) playbook: Playbook,
}

impl Stored {
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            arm: row.get("id")?,
            name: row.get("name")?,
            version: row.get("version")?,
            status: row.get("status")?,
            reason: row.get("reason")?,
            created: row.get("created")?,
            updated: row.get("updated")?,
            privacy: stored_privacy(row.get("privacy")?),
            base: row.get("base")?,
            changes: from_json(row, "changes")?,
            playbook: from_json(row, "content")?,
        })
    }

    /// Returns `None` for the plain harness, and for a playbook that has been deleted.
    pub(super) fn load(connection: &Connection, arm: Arm) -> rusqlite::Result<Option<Self>> {
        let mut select = connection.prepare_cached("SELECT * FROM playbooks WHERE id = ?")?;
        select.query_row([arm], Self::read).optional()
    }

    /// The name by which a client asks for this very version.
    pub(super) fn full_name(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.status, Status::Candidate | Status::Promoted)
    }
}

pub(super) fn set_status(
    connection: &Connection,
    arm: Arm,
    status: Status,
    reason: &str,
) -> rusqlite::Result<()> {
    let update = "UPDATE playbooks SET status = ?, reason = ?, updated = ? WHERE id = ?";
    connection.execute(update, params![status, reason, now(), arm])?;
    Ok(())
}

impl Status {
    pub(super) fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().to_owned()
    }
}

impl ToSql for Status {
    fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
        self.name().to_sql(parameter)
    }
}

impl FromSql for Status {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_value(Value::from(value.as_str()?)).map_err(FromSqlError::other)
    }
}

impl ToSql for Arm {
    fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
        self.0.to_sql(parameter)
    }
}

impl FromSql for Arm {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}
