//! Finds the task that a decision belongs to, starts new tasks, and evicts old ones.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::certificate::DECISIONS_TO_RECUR;
use super::digest::digest;
use super::signature::Signature;
use super::task::{CALIBRATED_SCOPE, Task, TaskInfo, TaskState};
use super::{Learner, LearningContext, Tasks, store};

/// Questions that have yet to recur have a limit of their own, so that they cannot push out those
/// that have.
const MAX_RECURRING_TASKS: usize = 256;
const MAX_NEW_TASKS: usize = 1024;

/// The fields are compared in order, and the task that ranks lowest is evicted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    is_pinned: bool,
    has_learned_anything: bool,
    last_used: i64,
}

impl Learner {
    pub(super) fn task_id(&self, scope: &str, teacher: &str, signature: &Signature) -> String {
        let hash = digest([scope, teacher, &self.fingerprint, &signature.key]);
        format!("head_{hash}")
    }

    pub(super) fn task_info(&self, scope: &str, signature: &Signature) -> TaskInfo {
        TaskInfo {
            scope: scope.to_owned(),
            models: self.fingerprint.clone(),
            kind: signature.kind.to_owned(),
            title: signature.title.clone(),
            options: signature.order.len(),
        }
    }

    /// Counts a decision for its task, which is started if need be, and returns the task.
    pub(super) fn count_decision(
        &self,
        context: LearningContext<'_>,
        signature: &Signature,
    ) -> Arc<Task> {
        let id = self.task_id(context.scope, context.teacher, signature);
        let mut tasks = self.tasks();
        let calibrated = tasks.get(&self.task_id(CALIBRATED_SCOPE, "", signature));
        let mut existing = tasks.get(&id);

        // A key that asked a few times before the question was calibrated must not miss out. It
        // starts again from the calibrated task, and keeps its examples.
        if let Some(own) = existing
            && let Some(calibrated) = calibrated
            && own.is_behind(calibrated)
        {
            own.state().is_forgotten = true;
            existing = None;
        }
        let is_new = existing.is_none();
        let task = match existing {
            Some(task) => Arc::clone(task),
            None => self.start_task(id.clone(), context.scope, signature, calibrated),
        };

        let mut state = task.state();
        state.certificate.decisions += 1;
        state.last_used = Timestamp::now().as_second();
        let has_just_recurred = state.certificate.decisions == DECISIONS_TO_RECUR;
        drop(state);

        if has_just_recurred {
            warn_of_lookalike(&tasks, &task, signature);
        }
        if is_new || has_just_recurred {
            tasks.insert(id, Arc::clone(&task));
            self.evict_for(&mut tasks, &task);
        }
        task
    }

    /// Whether the question may never come back. One that resembles a learned question is expected
    /// to.
    pub(super) fn is_one_off(&self, task: &Task, signature: &Signature) -> bool {
        if task.state().certificate.has_recurred() {
            return false;
        }
        lookalikes(&self.tasks(), task, signature).next().is_none()
    }

    /// If the question has been `calibrated`, the new task is a copy of that one.
    fn start_task(
        &self,
        id: String,
        scope: &str,
        signature: &Signature,
        calibrated: Option<&Arc<Task>>,
    ) -> Arc<Task> {
        let info = self.task_info(scope, signature);
        let Some(original) = calibrated else {
            return Arc::new(Task::new(id, info, TaskState::default()));
        };

        let mut state = original.state().clone();
        state.has_unsaved_evidence = true;
        let task = Arc::new(Task::new(id.clone(), info, state));
        let original_id = original.id.clone();
        store::save_with(&self.database, &task, move |connection| {
            store::tasks::copy(connection, &original_id, &id)
        });
        task
    }

    /// If the newcomer's group has grown past its limit, forgets one of the group's tasks. That
    /// is taken from the scope that has the most.
    fn evict_for(&self, tasks: &mut Tasks, newcomer: &Task) {
        let has_recurred = newcomer.state().certificate.has_recurred();
        let limit = if has_recurred {
            MAX_RECURRING_TASKS
        } else {
            MAX_NEW_TASKS
        };

        let mut candidates = Vec::new();
        for task in tasks.values() {
            if task.id == newcomer.id || task.info.scope == CALIBRATED_SCOPE {
                continue;
            }
            let state = task.state();
            if state.certificate.has_recurred() == has_recurred {
                let rank = EvictionRank {
                    is_pinned: state.is_pinned,
                    has_learned_anything: state.has_learned_anything(),
                    last_used: state.last_used,
                };
                candidates.push((Arc::clone(task), rank));
            }
        }
        if candidates.len() < limit {
            return;
        }

        let mut tasks_per_scope: HashMap<&str, usize> = HashMap::new();
        for (task, _) in &candidates {
            *tasks_per_scope.entry(&task.info.scope).or_default() += 1;
        }
        let victim = candidates.iter().min_by_key(|(task, rank)| {
            let scope_size = tasks_per_scope[task.info.scope.as_str()];
            (Reverse(scope_size), *rank)
        });
        if let Some((victim, _)) = victim {
            tasks.remove(&victim.id);
            store::erase(&self.database, victim);
        }
    }
}

/// The other tasks that have learned something about instructions like these, and that this scope
/// may have meant.
fn lookalikes<'a>(
    tasks: &'a Tasks,
    task: &'a Task,
    signature: &'a Signature,
) -> impl Iterator<Item = &'a Arc<Task>> {
    tasks.values().filter(|other| {
        let scope = &other.info.scope;
        let is_visible = *scope == task.info.scope || scope == CALIBRATED_SCOPE;
        other.id != task.id
            && is_visible
            && signature.resembles(&other.info.title)
            && other.state().has_learned_anything()
    })
}

fn warn_of_lookalike(tasks: &Tasks, task: &Task, signature: &Signature) {
    let mut lookalikes = lookalikes(tasks, task, signature);
    if let Some(other) = lookalikes.find(|other| other.info.kind == signature.kind) {
        tracing::warn!(
            "{} starts anew: it resembles {}, but its wording, options, teacher or models differ",
            task.id,
            other.id
        );
    }
}
