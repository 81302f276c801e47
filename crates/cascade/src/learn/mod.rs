//! Learns each recurring question from its escalations, and certifies how much of it may stay
//! local.
//!
//! - A *task* is one recurring question under one API key. The *teacher* is the upstream whose
//!   answers are its labels.
//! - A task's *scorer* is the judge alone, or a *head* that was trained on those labels.
//! - An answer is *lost* if it is kept local and differs from the teacher's. A *certificate* gives
//!   the thresholds at which the share of lost answers stays within a budget.
//! - Certificates rest on the *certification sample*, a random share of the decisions. One that is
//!   kept local gets its label from an *audit*, a call to the teacher in the background.

mod bound;
mod calibrate;
mod calibration;
mod certificate;
mod digest;
mod drift;
mod evidence;
mod example;
mod head;
mod kmeans;
mod lbfgs;
mod manage;
mod models;
mod neighbours;
mod ood;
mod prediction;
mod registry;
mod selection;
mod signature;
#[cfg(test)]
mod simulation;
mod store;
mod task;
mod training;

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use quick_cache::sync::Cache;
use reflexd_database::{Database, StoreError, StoreErrorKind};
use tokio::sync::Semaphore;

pub use self::calibrate::{ROWS_PER_SAMPLED_ROW, min_sampled_rows};
pub use self::calibration::{Calibration, OperatingPoint, Shortfall};
pub use self::evidence::Trial;
pub(crate) use self::example::Features;
pub use self::manage::{HeadChange, HeadReport};
pub use self::models::{Encoder, Models, StateEmbedding};
pub(crate) use self::prediction::{PendingLabel, Prediction};
use self::task::Task;

/// While this many sampled decisions wait for their labels, no more are drawn.
const MAX_PENDING_AUDITS: usize = 512;

const MAX_NAMED_TASKS: usize = 512;

type Tasks = HashMap<String, Arc<Task>>;

pub struct Learner {
    models: Models,
    /// The models' fingerprint. What was learned with other models does not apply.
    fingerprint: String,
    tasks: Mutex<Tasks>,
    /// The names of each task's options, in its own order. They are never stored, so a task has
    /// them only once it has been asked since the start.
    option_names: Cache<String, Arc<[String]>>,
    pub(crate) database: Database,
    training_queue: mpsc::Sender<Arc<Task>>,
    audit_permits: Arc<Semaphore>,
    _folder_lock: File,
}

/// What the learner needs to know of a request.
#[derive(Clone, Copy)]
pub(crate) struct LearningContext<'a> {
    /// This stands for the client's API key.
    pub(crate) scope: &'a str,
    /// The teacher's identity, which is empty if there is no teacher.
    pub(crate) teacher: &'a str,
    /// The loss budget, if a threshold is to be certified.
    pub(crate) max_loss: Option<f64>,
    /// A question is sampled if this is below its rate. All of a request's questions share it, so
    /// that many of them make no more calls for audits than one does.
    pub(crate) draw: f64,
}

impl Learner {
    /// Returns `None` if another process learns in this folder. Two cannot, since each holds in
    /// memory what the other would change.
    pub fn open(folder: &Path) -> Result<Option<Self>, StoreError> {
        let database = Database::open(folder, &store::FORMAT)?;
        Self::load(folder, database).map_err(|kind| store::FORMAT.error(folder, kind))
    }

    fn load(folder: &Path, database: Database) -> Result<Option<Self>, StoreErrorKind> {
        let folder_lock = File::open(folder)?;
        if let Err(TryLockError::WouldBlock) = folder_lock.try_lock() {
            return Ok(None);
        }

        let connection = store::FORMAT.open_to_read(folder)?;
        let tasks = store::tasks::load_all(&connection)?
            .into_iter()
            .map(|task| (task.id.clone(), Arc::new(task)))
            .collect();
        Ok(Some(Self {
            models: Models::default(),
            fingerprint: String::new(),
            tasks: Mutex::new(tasks),
            option_names: Cache::new(MAX_NAMED_TASKS),
            training_queue: training::spawn(folder.to_owned(), database.clone())?,
            database,
            audit_permits: Arc::new(Semaphore::new(MAX_PENDING_AUDITS)),
            _folder_lock: folder_lock,
        }))
    }

    /// The models come after the store is opened, so that a fault in the store shows before they
    /// are downloaded.
    pub fn with_models(mut self, mut models: Models) -> Self {
        models.keep_examples(|fingerprint| {
            let tasks = self.tasks();
            let mut own = tasks
                .values()
                .filter(|task| task.info.models == fingerprint);
            own.any(|task| task.state().examples > 0)
        });
        self.fingerprint = models.fingerprint();
        self.models = models;

        let stale = self
            .tasks()
            .values()
            .filter(|task| self.is_stale(task) && task.state().has_learned_anything())
            .count();
        if stale > 0 {
            tracing::warn!(
                "{stale} of the stored heads are not known to be for this judge and encoder, so \
                 their questions are learned anew; /v1/heads lists them as stale"
            );
        }
        self
    }

    /// The embedding is empty if there is no encoder, or if it fails. This belongs on a thread
    /// that may block.
    pub(crate) fn encode(&self, state: &str) -> StateEmbedding {
        let Some(encoder) = &self.models.encoder else {
            return StateEmbedding::default();
        };
        match (encoder.encode)(state) {
            Ok(embedding) => embedding,
            Err(cause) => {
                tracing::error!("the encoder failed: {cause}");
                StateEmbedding::default()
            }
        }
    }

    /// The list is empty where the names are not known.
    pub fn option_names(&self, head: &str) -> Arc<[String]> {
        self.option_names.get(head).unwrap_or_default()
    }

    fn note_option_names<'a>(&self, task: &Task, names: impl Iterator<Item = &'a str>) {
        if self.option_names.get(&task.id).is_none() {
            let names = names.map(str::to_owned).collect();
            self.option_names.insert(task.id.clone(), names);
        }
    }

    fn is_stale(&self, task: &Task) -> bool {
        task.info.models != self.fingerprint
    }

    fn tasks(&self) -> MutexGuard<'_, Tasks> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn queue_training(&self, task: &Arc<Task>) {
        let was_queued = std::mem::replace(&mut task.state().is_queued, true);
        if was_queued {
            return;
        }
        // The task goes by way of the writer, so that training finds all the examples that were
        // queued before it.
        let queue = self.training_queue.clone();
        let task = Arc::clone(task);
        self.database.submit(move |_| queue.send(task).ok());
    }
}
