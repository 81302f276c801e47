//! Opens an SQLite file of a versioned format, and creates or migrates it as needed.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rusqlite::backup::Backup;
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::error::{StoreError, StoreErrorKind};

/// Several servers may share a file, so each waits this long for another's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Format {
    pub file: &'static str,
    /// What messages call the file.
    pub description: &'static str,
    /// SQLite's `application_id`.
    pub magic: [u8; 4],
    pub schema: &'static str,
    /// The first version that was released.
    pub oldest_version: i32,
    /// Each migration leads to the next version, starting from the oldest. Every version has a
    /// file in `tests/formats`.
    pub migrations: &'static [&'static str],
}

impl Format {
    /// SQLite's `user_version`.
    fn version(&self) -> i32 {
        self.oldest_version + self.migrations.len() as i32
    }

    /// An error that names this format's file in `folder`.
    pub fn error(&self, folder: &Path, kind: impl Into<StoreErrorKind>) -> StoreError {
        StoreError::new(folder.join(self.file), kind)
    }

    pub fn open_to_write(&self, folder: &Path) -> Result<Connection, StoreErrorKind> {
        let path = folder.join(self.file);
        create_private_folder(folder)?;
        create_private_file(&path)?;

        let mut connection = connect(&path)?;
        self.migrate(&mut connection)?;
        // With these settings a commit survives the process without waiting for the disk, and a
        // reader stalls no server.
        connection.pragma_update(None, "journal_mode", "wal")?;
        connection.pragma_update(None, "synchronous", "normal")?;
        Ok(connection)
    }

    /// An older file is migrated in a temporary copy, since it may be read-only, or in use by an
    /// older server.
    pub fn open_to_read(&self, folder: &Path) -> Result<Connection, StoreErrorKind> {
        let path = folder.join(self.file);
        if !path.try_exists()? {
            return Err(StoreErrorKind::Missing(self.description));
        }
        let connection = connect(&path)?;
        let Some(version) = self.stored_version(&connection)? else {
            return Err(StoreErrorKind::Missing(self.description));
        };
        if version == self.version() {
            return Ok(connection);
        }
        self.open_copy(folder)
    }

    /// A temporary copy in the current version, which is blank if there is no file.
    pub fn open_copy(&self, folder: &Path) -> Result<Connection, StoreErrorKind> {
        let path = folder.join(self.file);
        let mut copy = Connection::open("")?;
        if path.try_exists()? {
            let original = connect(&path)?;
            let pause = Duration::from_millis(50);
            Backup::new(&original, &mut copy)?.run_to_completion(i32::MAX, pause, None)?;
        }
        self.migrate(&mut copy)?;
        Ok(copy)
    }

    /// Brings the file to the current version in one transaction. It always writes, and so also
    /// finds out whether the file can be written.
    fn migrate(&self, connection: &mut Connection) -> Result<(), StoreErrorKind> {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        match self.stored_version(&transaction)? {
            None => {
                let application_id = i32::from_be_bytes(self.magic);
                transaction.execute_batch(self.schema)?;
                transaction.pragma_update(None, "application_id", application_id)?;
            }
            Some(found) => {
                let applied = (found - self.oldest_version) as usize;
                for migration in &self.migrations[applied..] {
                    transaction.execute_batch(migration)?;
                }
            }
        }
        transaction.pragma_update(None, "user_version", self.version())?;
        Ok(transaction.commit()?)
    }

    /// Returns `None` for a blank file, and fails unless this release can read it.
    fn stored_version(&self, connection: &Connection) -> Result<Option<i32>, StoreErrorKind> {
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let magic = pragma("application_id")?;
        let found = pragma("user_version")?;
        let schema_version = pragma("schema_version")?;
        let known = self.version();

        if magic == 0 && found == 0 && schema_version == 0 {
            Ok(None)
        } else if magic.to_be_bytes() != self.magic {
            Err(StoreErrorKind::Foreign)
        } else if found < self.oldest_version {
            Err(StoreErrorKind::Unreleased(found))
        } else if found > known {
            Err(StoreErrorKind::Newer { found, known })
        } else {
            Ok(Some(found))
        }
    }
}

fn create_private_folder(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().recursive(true).mode(0o700).create(folder) {
        // An existing folder is no error, so something else has this name.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(ErrorKind::NotADirectory.into())
        }
        result => result,
    }
}

fn create_private_file(path: &Path) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    match options.open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Opens a file that exists, whatever its format.
pub fn connect(path: &Path) -> Result<Connection, StoreErrorKind> {
    // SQLite cannot mistake an absolute path for a `file:` URI.
    let path = std::path::absolute(path)?;
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.pragma_update(None, "foreign_keys", true)?;
    // Without this, deleted rows would stay readable in the file's free pages.
    connection.pragma_update(None, "secure_delete", true)?;
    Ok(connection)
}

/// Moves the write-ahead log into the file, and cuts it to nothing. Returns false if another
/// connection has kept that from happening.
pub fn empty_log(connection: &Connection) -> bool {
    let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
    let was_blocked = connection.query_row(checkpoint, [], |row| row.get::<_, bool>(0));
    was_blocked == Ok(false)
}
