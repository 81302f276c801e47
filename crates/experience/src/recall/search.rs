//! Finds the past runs for a request, and indexes the backlog on a thread of its own.

use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use reflexd_database::StoreError;
use rusqlite::{Connection, params};
use tracing::{error, warn};

use super::index::Index;
use super::past_run::PastRun;
use super::standing::{Owner, Standing, Wanted};
use super::vector::{self, Meaning, UNRELATED_TEXTS, Vector};
use super::{TextEncoder, lock};
use crate::runs::Runs;

/// The curator reads this many runs.
const RECALLED: usize = 3;

/// The rest stand in for a run that is damaged, or that has changed since it was indexed.
const CANDIDATES: usize = 8;

/// A request embeds the backlog itself if it is no longer than this.
const EMBEDDED_AT_ONCE: usize = 16;

const IDLE_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);

pub(crate) struct Search {
    runs: Runs,
    encoder: Option<TextEncoder>,
    baseline: OnceLock<Option<f32>>,
    /// This is a JSON list.
    pub(crate) barred_tiers: String,
    index: Mutex<Index>,
    /// Whoever embeds the backlog holds this, so that no run is embedded twice.
    embedding: Mutex<()>,
    indexer: Once,
}

impl Search {
    pub(super) fn new(
        runs: Runs,
        encoder: Option<TextEncoder>,
        barred_tiers: &[String],
    ) -> Result<Arc<Self>, StoreError> {
        let barred_tiers = serde_json::json!(barred_tiers).to_string();
        let index = Index::new(runs.connect()?, encoder.as_ref(), &barred_tiers);
        Ok(Arc::new(Self {
            runs,
            encoder,
            baseline: OnceLock::new(),
            barred_tiers,
            index: Mutex::new(index),
            embedding: Mutex::default(),
            indexer: Once::new(),
        }))
    }

    /// Starts the thread, which ends once this has been dropped.
    pub(super) fn keep_indexing(self: &Arc<Self>) {
        self.indexer.call_once(|| {
            let search = Arc::downgrade(self);
            let builder = thread::Builder::new().name("recall".into());
            if let Err(cause) = builder.spawn(move || run_indexer(&search)) {
                error!("cannot index the runs in the background: {cause}");
            }
        });
    }

    /// The most similar run comes first. This belongs on a thread that may block.
    pub(crate) fn find(self: &Arc<Self>, wanted: &Wanted) -> Result<Vec<PastRun>, StoreError> {
        self.keep_indexing();
        let candidates = self.candidates(wanted);
        let candidates = candidates.map_err(|error| self.runs.error(error))?;

        let connection = self.runs.connect()?;
        let mut found = Vec::new();
        for run in candidates {
            let admits = |owner: &Owner, standing: &Standing| {
                *owner == wanted.owner && wanted.admits(run, standing)
            };
            match PastRun::load(&connection, run, &self.barred_tiers, admits) {
                Ok(past_run) => found.extend(past_run),
                Err(error) => warn!("a run cannot be recalled: {}", self.runs.error(error)),
            }
            if found.len() == RECALLED {
                break;
            }
        }
        Ok(found)
    }

    fn candidates(&self, wanted: &Wanted) -> rusqlite::Result<Vec<i64>> {
        let meaning = self.meaning(&wanted.text);
        let mut index = lock(&self.index);
        index.catch_up()?;
        if (1..=EMBEDDED_AT_ONCE).contains(&index.unembedded.len()) {
            drop(index);
            self.embed_some()?;
            index = lock(&self.index);
            index.catch_up()?;
        }
        Ok(match index.shelves.get(&wanted.owner) {
            Some(shelf) => shelf.nearest(wanted, meaning.as_ref(), CANDIDATES),
            None => Vec::new(),
        })
    }

    fn meaning(&self, text: &str) -> Option<Meaning> {
        let baseline = self.baseline.get_or_init(|| {
            let unrelated = UNRELATED_TEXTS.iter().map(|text| self.embed(text));
            let unrelated: Vec<Vector> = unrelated.collect::<Option<_>>()?;
            Some(vector::baseline(&unrelated))
        });
        Some(Meaning {
            baseline: (*baseline)?,
            vector: self.embed(text)?,
        })
    }

    /// A text that the encoder fails on goes by its words.
    fn embed(&self, text: &str) -> Option<Vector> {
        match (self.encoder.as_ref()?.encode)(text) {
            Ok(values) => Some(Vector::quantized(&values)),
            Err(cause) => {
                warn!("recall's encoder failed: {}", cause.escape_debug());
                None
            }
        }
    }

    /// Stores the vectors of the newest runs that lack one, and returns whether there were any. The
    /// index is free while the encoder works.
    fn embed_some(&self) -> rusqlite::Result<bool> {
        let _embedding = lock(&self.embedding);
        let index = lock(&self.index);
        let newest = index.unembedded.iter().rev().take(EMBEDDED_AT_ONCE);
        let batch: Vec<i64> = newest.copied().collect();
        drop(index);
        let Some(encoder) = self.encoder.as_ref().filter(|_| !batch.is_empty()) else {
            return Ok(false);
        };

        let mut vectors = Vec::new();
        for &run in &batch {
            let text = lock(&self.index).cue(run)?;
            if let Some(vector) = text.and_then(|text| self.embed(&text)) {
                vectors.push((run, vector));
            }
        }
        let fingerprint = encoder.fingerprint.clone();
        let store = move |file: &Connection| store_vectors(file, &fingerprint, &vectors);
        self.runs.write_and_wait(store);

        // One that has failed is tried again only when its run changes.
        let mut index = lock(&self.index);
        for run in &batch {
            index.unembedded.remove(run);
        }
        Ok(true)
    }

    /// Returns whether there may be more to do. Words come first, since they are far quicker.
    fn index_some(&self) -> rusqlite::Result<bool> {
        let has_all_words = lock(&self.index).catch_up()?;
        Ok(!has_all_words || self.embed_some()?)
    }
}

fn run_indexer(search: &Weak<Search>) {
    while let Some(search) = search.upgrade() {
        let started = Instant::now();
        let pause = match search.index_some() {
            // It rests as long as it has worked, which leaves the locks and a core to the requests.
            Ok(true) => started.elapsed(),
            Ok(false) => IDLE_PAUSE,
            Err(cause) => {
                error!("cannot index the runs: {}", search.runs.error(cause));
                PAUSE_AFTER_FAILURE
            }
        };
        drop(search);
        thread::sleep(pause);
    }
}

/// A run may have been deleted meanwhile, or embedded by another server.
fn store_vectors(
    connection: &Connection,
    encoder: &str,
    vectors: &[(i64, Vector)],
) -> rusqlite::Result<()> {
    let mut insert = connection.prepare_cached(
        "INSERT INTO vectors SELECT run, ?, ? FROM cues WHERE run = ? ON CONFLICT DO NOTHING",
    )?;
    for (run, vector) in vectors {
        insert.execute(params![encoder, vector.to_bytes(), run])?;
    }
    Ok(())
}
