//! The ledger's full copies of requests and replies.

use jiff::Timestamp;
use rusqlite::{Connection, params};

/// A request and its reply, in full.
#[derive(Default)]
pub struct Trajectory {
    pub request: String,
    pub key: String,
    pub conversation: String,
    pub path: &'static str,
    /// The request's body, as JSON.
    pub body: String,
    /// The reply, as JSON.
    pub reply: String,
}

impl Trajectory {
    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        connection.execute(
            "INSERT INTO trajectories VALUES (?, ?, ?, ?, ?, ?, ?)",
            params![
                self.request,
                self.conversation,
                Timestamp::now().as_millisecond(),
                self.path,
                self.body,
                self.reply,
                self.key
            ],
        )?;
        Ok(())
    }
}
