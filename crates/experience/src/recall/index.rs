//! Mirrors the file's cues and vectors in memory. It learns of changes only from the file, so it
//! also sees those of other processes.

use std::collections::{BTreeSet, HashMap};

use rusqlite::{Connection, OptionalExtension, named_params};

use super::TextEncoder;
use super::shelf::Shelf;
use super::standing::{Owner, Standing};
use super::vector::Vector;

/// Whoever catches up reads at most this many runs, so no request waits long for a backlog.
const ROWS_AT_ONCE: u32 = 2048;

pub(super) struct Index {
    connection: Connection,
    /// The fingerprint of the encoder whose vectors are read.
    encoder: Option<String>,
    /// A vector of another length is damaged, and is passed over.
    dimensions: usize,
    barred_tiers: String,
    /// The last one that has been read.
    revision: i64,
    pub(super) shelves: HashMap<Owner, Shelf>,
    /// The runs that lack a vector of that encoder.
    pub(super) unembedded: BTreeSet<i64>,
}

impl Index {
    pub(super) fn new(
        connection: Connection,
        encoder: Option<&TextEncoder>,
        barred_tiers: &str,
    ) -> Self {
        Self {
            connection,
            encoder: encoder.map(|encoder| encoder.fingerprint.clone()),
            dimensions: encoder.map_or(0, |encoder| encoder.dimensions),
            barred_tiers: barred_tiers.to_owned(),
            revision: 0,
            shelves: HashMap::new(),
            unembedded: BTreeSet::new(),
        }
    }

    /// Returns whether it is now up to date.
    pub(super) fn catch_up(&mut self) -> rusqlite::Result<bool> {
        let is_complete = self.read_revisions()? < ROWS_AT_ONCE;
        if is_complete {
            self.forget_deleted()?;
        }
        Ok(is_complete)
    }

    /// Returns how many it has read.
    fn read_revisions(&mut self) -> rusqlite::Result<u32> {
        let query = format!(
            "SELECT {}, revisions.id, runs.id, key, salt, text, data
            FROM revisions CROSS JOIN runs ON runs.id = revisions.run
                CROSS JOIN cues ON cues.run = runs.id
                LEFT JOIN vectors ON vectors.run = runs.id AND encoder = :encoder
                    AND length(data) = :dimensions
            WHERE revisions.id > :revision ORDER BY revisions.id LIMIT :limit",
            Standing::COLUMNS
        );
        let mut select = self.connection.prepare_cached(&query)?;
        let mut rows = select.query(named_params! {
            ":barred_tiers": self.barred_tiers,
            ":encoder": self.encoder,
            ":dimensions": self.dimensions as i64,
            ":revision": self.revision,
            ":limit": ROWS_AT_ONCE,
        })?;

        let mut count = 0;
        while let Some(row) = rows.next()? {
            let run = row.get(7)?;
            let owner = Owner {
                key: row.get(8)?,
                salt: row.get(9)?,
            };
            let text: String = row.get(10)?;
            let data: Option<Vec<u8>> = row.get(11)?;
            if data.is_none() && self.encoder.is_some() {
                self.unembedded.insert(run);
            } else {
                self.unembedded.remove(&run);
            }
            let vector = data.as_deref().map(Vector::from_bytes);
            let shelf = self.shelves.entry(owner).or_default();
            shelf.put(run, &text, Standing::read(row)?, vector);
            self.revision = row.get(6)?;
            count += 1;
        }
        Ok(count)
    }

    /// A deletion leaves no trace in the file, so it shows only in the count. If a new run hides it
    /// there, the next call sees it.
    fn forget_deleted(&mut self) -> rusqlite::Result<()> {
        let mut count = self
            .connection
            .prepare_cached("SELECT count(*) FROM revisions")?;
        let stored: i64 = count.query_row([], |row| row.get(0))?;
        let known: usize = self.shelves.values().map(Shelf::len).sum();
        if known as i64 <= stored {
            return Ok(());
        }

        let mut select = self
            .connection
            .prepare_cached("SELECT run FROM revisions ORDER BY run")?;
        let runs = select.query_map([], |row| row.get(0))?;
        let runs: Vec<i64> = runs.collect::<Result<_, _>>()?;
        let exists = |run| runs.binary_search(&run).is_ok();
        self.unembedded.retain(|&run| exists(run));
        self.shelves.retain(|_, shelf| {
            shelf.retain(exists);
            shelf.len() > 0
        });
        Ok(())
    }

    /// Returns `None` if the run has been deleted.
    pub(super) fn cue(&self, run: i64) -> rusqlite::Result<Option<String>> {
        let query = "SELECT text FROM cues WHERE run = ?";
        let mut select = self.connection.prepare_cached(query)?;
        select.query_row([run], |row| row.get(0)).optional()
    }
}
