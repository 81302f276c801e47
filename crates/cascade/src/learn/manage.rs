//! What a client can do to its own tasks: give feedback, list, pin, roll back and forget.

use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::{Caller, Policy};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::example::Split;
use super::head::Head;
use super::signature::option_hash;
use super::store::heads::Version;
use super::task::{CALIBRATED_SCOPE, Task};
use super::{Learner, store};
use crate::threshold::max_loss_of;

pub struct HeadReport {
    pub id: String,
    pub kind: String,
    pub instructions: String,
    pub decisions: u64,
    /// Seconds since the Unix epoch. This is zero for a calibrated task, since only its copies are
    /// used.
    pub last_used: i64,
    /// The size of the certification sample at the last evaluation.
    pub sample: usize,
    /// How much of it has each answer, where the answers have guarantees of their own.
    pub sample_by_answer: Vec<usize>,
    /// For each of `fast`, `balanced` and `quality`, the highest threshold of any answer, once all
    /// answers are certified.
    pub thresholds: [Option<f64>; 3],
    pub withdrawals: u32,
    pub version: u32,
    pub is_pinned: bool,
    pub skips_judge: bool,
    pub is_calibrated: bool,
    /// It is not known to be for this judge and encoder, and so is not used.
    pub is_stale: bool,
    pub versions: Vec<Version>,
}

#[derive(Clone, Copy)]
pub enum HeadChange {
    /// Without a version, this pins the current one.
    Pin(Option<u32>),
    Unpin,
    RollBack,
}

fn not_found(field: &str, message: &str) -> ApiError {
    ApiError {
        kind: ErrorKind::NotFound,
        code: Some("not_found"),
        ..ApiError::invalid(field, message)
    }
}

async fn await_store<T>(job: oneshot::Receiver<Result<T, String>>) -> Result<T, ApiError> {
    let cause = match job.await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => cause,
        Err(_) => "its thread has stopped".into(),
    };
    let message = format!("The store of learned heads failed: {cause}.");
    Err(ApiError::new(ErrorKind::Internal, message))
}

fn unknown_decision() -> ApiError {
    let message = "There is no such decision to learn from: it is another API key's, or too old, \
        or no local answer was judged and given. Each of a turn's `reflexd.fields` has its own id.";
    not_found("id", message)
}

/// What was calibrated belongs to whoever runs the server. Where keys are not checked, that is the
/// caller who sends none.
fn is_visible(task: &Task, caller: &Caller) -> bool {
    let runs_the_server = if caller.name.is_empty() {
        caller.scope.is_empty()
    } else {
        caller.is_operator
    };
    task.info.scope == caller.scope || (runs_the_server && task.info.scope == CALIBRATED_SCOPE)
}

impl Learner {
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let job = self
            .database
            .submit(|writer| writer.commit(|transaction| read(transaction)));
        await_store(job).await
    }

    fn visible_task(&self, caller: &Caller, id: &str) -> Result<Arc<Task>, ApiError> {
        match self.tasks().get(id) {
            Some(task) if is_visible(task, caller) => Ok(Arc::clone(task)),
            _ => Err(not_found(
                "id",
                "This API key has no such head. /v1/heads lists those that it has.",
            )),
        }
    }

    /// `outcome` is the name of the option that was right. Returns the id of the head that learns
    /// from it, and the option's number in that head.
    pub async fn take_feedback(
        &self,
        caller: &Caller,
        decision: String,
        outcome: &str,
    ) -> Result<(String, usize), ApiError> {
        // The examples that come from a file are stored with an empty id.
        if decision.is_empty() {
            return Err(unknown_decision());
        }
        let id = decision.clone();
        let found = self
            .read(move |connection| store::examples::find(connection, &id))
            .await?;
        let found = found.ok_or_else(unknown_decision)?;
        let task = self
            .visible_task(caller, &found.task)
            .map_err(|_| unknown_decision())?;

        let hash = option_hash(outcome);
        let Some(label) = found.option_hashes.iter().position(|&each| each == hash) else {
            let message = "`outcome` is none of that decision's options.";
            return Err(ApiError::invalid("outcome", message));
        };

        let is_sampled = found.split == Split::Certification;
        if !is_sampled {
            task.state().count_example();
        }
        let is_due = is_sampled || task.state().is_training_due();
        let saved = store::save_with(&self.database, &task, move |connection| {
            store::examples::set_feedback_label(connection, &decision, label)
        });
        await_store(saved).await?;
        if is_due {
            self.queue_training(&task);
        }
        Ok((found.task, label))
    }

    /// The start of a head's question, unless it has been forgotten.
    pub fn title(&self, id: &str) -> Option<String> {
        let task = self.tasks().get(id).cloned()?;
        if task.can_have_head() {
            Some(task.info.title.clone())
        } else {
            Some(format!("While its options are new: {}", task.info.title))
        }
    }

    /// Whether this is the pool that answers a question while its options are new.
    pub fn is_pooled(&self, id: &str) -> bool {
        let tasks = self.tasks();
        tasks.get(id).is_some_and(|task| !task.can_have_head())
    }

    /// The questions that have recurred, the most asked first.
    pub async fn list_heads(&self, caller: &Caller) -> Result<Vec<HeadReport>, ApiError> {
        let mut listed = Vec::new();
        for task in self.tasks().values() {
            if is_visible(task, caller) && task.state().certificate.has_recurred() {
                listed.push((Arc::clone(task), self.is_stale(task)));
            }
        }

        let report_all = move |connection: &Connection| {
            listed
                .iter()
                .map(|(task, is_stale)| report(connection, task, *is_stale))
                .collect()
        };
        let mut reports: Vec<HeadReport> = self.read(report_all).await?;
        reports.sort_by(|a, b| b.decisions.cmp(&a.decisions).then_with(|| a.id.cmp(&b.id)));
        Ok(reports)
    }

    pub async fn change_head(
        &self,
        caller: &Caller,
        id: &str,
        change: HeadChange,
    ) -> Result<HeadReport, ApiError> {
        let task = self.visible_task(caller, id)?;
        let current = task.state().version;
        let target = Arc::clone(&task);
        let (version, head) = self
            .read(move |connection| load_target(connection, &target, change, current))
            .await?;

        if head.is_none() && version != 0 && version != current {
            return Err(not_found("version", "This head has no such version."));
        }
        if matches!(change, HeadChange::RollBack) && current == 0 {
            let message = "The judge alone is in force, so there is nothing to roll back.";
            return Err(ApiError::new(ErrorKind::Conflict, message));
        }

        apply(&task, change, version, head);
        await_store(store::save(&self.database, &task)).await?;
        self.queue_training(&task);

        let is_stale = self.is_stale(&task);
        self.read(move |connection| report(connection, &task, is_stale))
            .await
    }

    pub async fn forget(&self, caller: &Caller, id: &str) -> Result<(), ApiError> {
        let task = self.visible_task(caller, id)?;
        // The deletion is queued under the lock, so that it comes before the writes of a new task
        // with the same id.
        let erased = {
            let mut tasks = self.tasks();
            tasks.remove(id);
            store::erase(&self.database, &task)
        };
        await_store(erased).await
    }
}

/// Returns the version that a change leads to, and its head if that is stored.
fn load_target(
    connection: &Connection,
    task: &Task,
    change: HeadChange,
    current: u32,
) -> rusqlite::Result<(u32, Option<Head>)> {
    let version = match change {
        HeadChange::Pin(Some(version)) => version,
        HeadChange::Pin(None) | HeadChange::Unpin => current,
        HeadChange::RollBack => {
            let versions = store::heads::versions(connection, &task.id)?;
            let previous = versions.iter().rfind(|each| each.version < current);
            previous.map_or(0, |previous| previous.version)
        }
    };
    let head = store::heads::load(connection, &task.id, version, task.info.options)?;
    Ok((version, head))
}

fn apply(task: &Task, change: HeadChange, version: u32, head: Option<Head>) {
    let mut state = task.state();
    state.is_pinned = !matches!(change, HeadChange::Unpin);
    state.revision += 1;
    if version != state.version {
        state.version = version;
        state.head = head.map(Arc::new);
        state.unsaved_head_examples = None;
        state.certificate.end_test();
        state.ood_detector = None;
        state.has_unsaved_evidence = true;
    }
}

fn report(connection: &Connection, task: &Task, is_stale: bool) -> rusqlite::Result<HeadReport> {
    let versions = store::heads::versions(connection, &task.id)?;
    let state = task.state();
    let evidence = &state.certificate.evidence;
    let thresholds = if is_stale {
        [None; 3]
    } else {
        Policy::WITH_A_BUDGET.map(|policy| evidence.highest_threshold(max_loss_of(policy)))
    };

    Ok(HeadReport {
        id: task.id.clone(),
        kind: task.info.kind.clone(),
        instructions: task.info.title.clone(),
        decisions: state.certificate.decisions,
        last_used: state.last_used,
        sample: evidence.overall.count,
        sample_by_answer: evidence.by_answer.iter().map(|tally| tally.count).collect(),
        thresholds,
        withdrawals: state.epoch,
        version: state.version,
        is_pinned: state.is_pinned,
        skips_judge: state.skips_judge(),
        is_calibrated: task.info.scope == CALIBRATED_SCOPE,
        is_stale,
        versions,
    })
}
