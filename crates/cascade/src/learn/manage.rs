//! What a client can do to its own lessons: give feedback, list, pin, roll back and forget.

use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::{Caller, Policy};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::contest::Role;
use super::lesson::Lesson;
use super::store::{self, Version};
use super::subject::mark;
use super::{CALIBRATED, Learner};
use crate::gate::max_loss_of;

pub struct HeadReport {
    pub id: String,
    pub kind: String,
    pub instructions: String,
    pub decisions: u64,
    /// Seconds since the Unix epoch. Zero for what was calibrated, of which only copies are used.
    pub last_used: i64,
    /// The size of the sample at the last look.
    pub sample: usize,
    /// How much of it has each answer, where the answers have promises of their own.
    pub sample_by_answer: Vec<usize>,
    /// For `fast`, `balanced` and `quality`: the highest of any answer, once all are certified.
    pub thresholds: [Option<f64>; 3],
    pub withdrawals: u32,
    pub version: u32,
    pub is_pinned: bool,
    pub skips_judge: bool,
    pub is_from_a_file: bool,
    /// It is not known to be for this judge and encoder, and so is not used.
    pub is_stale: bool,
    pub versions: Vec<Version>,
}

#[derive(Clone, Copy)]
pub enum Change {
    /// Without a version, the one in force.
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

async fn stored<T>(outcome: oneshot::Receiver<Result<T, String>>) -> Result<T, ApiError> {
    let outcome = outcome
        .await
        .unwrap_or_else(|_| Err("its thread has stopped".into()));
    outcome.map_err(|cause| {
        ApiError::new(
            ErrorKind::Internal,
            format!("The store of learned heads failed: {cause}."),
        )
    })
}

/// What was calibrated belongs to whoever runs the server. Where keys are not checked, they ask without one.
fn is_visible(lesson: &Lesson, caller: &Caller) -> bool {
    let runs_the_server = if caller.name.is_empty() {
        caller.scope.is_empty()
    } else {
        caller.is_operator
    };
    lesson.about.scope == caller.scope || (runs_the_server && lesson.about.scope == CALIBRATED)
}

impl Learner {
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        stored(
            self.database
                .submit(|writer| writer.commit(|open| read(open))),
        )
        .await
    }

    fn lesson(&self, caller: &Caller, id: &str) -> Result<Arc<Lesson>, ApiError> {
        let lesson = self
            .lessons()
            .get(id)
            .filter(|lesson| is_visible(lesson, caller))
            .cloned();
        lesson.ok_or_else(|| {
            not_found(
                "id",
                "This API key has no such head. /v1/heads lists those that it has.",
            )
        })
    }

    /// `outcome` is the name of the option that was right. Returns the id of the head that it teaches.
    pub async fn take_feedback(
        &self,
        caller: &Caller,
        decision: String,
        outcome: &str,
    ) -> Result<String, ApiError> {
        let unknown = || {
            let why =
                "it is another API key's, or too old, or no local answer was judged and given";
            not_found(
                "id",
                &format!("There is no such decision to learn from: {why}."),
            )
        };
        let id = decision.clone();
        let found = self
            .read(move |open| store::find(open, &id))
            .await?
            .filter(|_| !decision.is_empty());
        let found = found.ok_or_else(unknown)?;
        let lesson = self.lesson(caller, &found.lesson).map_err(|_| unknown())?;
        let label = found.marks.iter().position(|&each| each == mark(outcome));
        let label = label.ok_or_else(|| {
            ApiError::invalid("outcome", "`outcome` is none of that decision's options.")
        })?;
        if found.role != Role::Sample {
            lesson.state().count_example();
        }
        let is_due = found.role == Role::Sample || lesson.state().is_fit_due();
        stored(self.write(&lesson, move |open| store::correct(open, &decision, label))).await?;
        if is_due {
            self.queue_study(&lesson);
        }
        Ok(found.lesson)
    }

    /// The start of a head's question, unless it has been forgotten.
    pub fn title(&self, id: &str) -> Option<String> {
        let lesson = self.lessons().get(id).cloned()?;
        Some(format!(
            "{}{}",
            if lesson.takes_heads() {
                ""
            } else {
                "With new options: "
            },
            lesson.about.title
        ))
    }

    /// The questions that have recurred, the most asked first.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<HeadReport>, ApiError> {
        let is_listed = |lesson: &&Arc<Lesson>| {
            is_visible(lesson, caller) && lesson.state().standing.has_recurred()
        };
        let with_staleness = |lesson: &Arc<Lesson>| (Arc::clone(lesson), self.is_stale(lesson));
        let lessons: Vec<_> = self
            .lessons()
            .values()
            .filter(is_listed)
            .map(with_staleness)
            .collect();
        let report_all = move |open: &Connection| {
            lessons
                .iter()
                .map(|(lesson, is_stale)| report(open, lesson, *is_stale))
                .collect()
        };
        let mut reports: Vec<HeadReport> = self.read(report_all).await?;
        reports.sort_by(|a, b| b.decisions.cmp(&a.decisions).then_with(|| a.id.cmp(&b.id)));
        Ok(reports)
    }

    pub async fn change(
        &self,
        caller: &Caller,
        id: &str,
        change: Change,
    ) -> Result<HeadReport, ApiError> {
        let lesson = self.lesson(caller, id)?;
        let (id, options, in_force) = (
            lesson.id.clone(),
            lesson.about.options,
            lesson.state().version,
        );
        let find = move |open: &Connection| {
            let earlier = store::versions(open, &id)?
                .iter()
                .map(|each| each.version)
                .rfind(|&each| each < in_force);
            let version = match change {
                Change::Pin(Some(version)) => version,
                Change::Pin(None) | Change::Unpin => in_force,
                Change::RollBack => earlier.unwrap_or(0),
            };
            Ok((version, store::head(open, &id, version, options)?))
        };
        let (version, head) = self.read(find).await?;
        if head.is_none() && ![0, in_force].contains(&version) {
            return Err(not_found("version", "This head has no such version."));
        } else if matches!(change, Change::RollBack) && in_force == 0 {
            return Err(ApiError::new(
                ErrorKind::Conflict,
                "The judge alone is in force, so there is nothing to roll back.",
            ));
        }
        {
            let mut state = lesson.state();
            state.is_pinned = !matches!(change, Change::Unpin);
            state.revision += 1;
            if version != state.version {
                (state.version, state.head, state.new_head) = (version, head.map(Arc::new), None);
                state.standing.end_test();
                state.familiarity = None;
                state.has_new_evidence = true;
            }
        }
        stored(self.write(&lesson, |_| Ok(()))).await?;
        self.queue_study(&lesson);
        let is_stale = self.is_stale(&lesson);
        self.read(move |open| report(open, &lesson, is_stale)).await
    }

    pub async fn forget(&self, caller: &Caller, id: &str) -> Result<(), ApiError> {
        let lesson = self.lesson(caller, id)?;
        let erased = {
            let mut lessons = self.lessons();
            lessons.remove(id);
            self.erase(&lesson)
        };
        stored(erased).await
    }
}

fn report(open: &Connection, lesson: &Lesson, is_stale: bool) -> rusqlite::Result<HeadReport> {
    let (versions, state) = (store::versions(open, &lesson.id)?, lesson.state());
    let evidence = &state.standing.evidence;
    Ok(HeadReport {
        id: lesson.id.clone(),
        kind: lesson.about.kind.clone(),
        instructions: lesson.about.title.clone(),
        decisions: state.standing.decisions,
        last_used: state.last_used,
        sample: evidence.overall.count,
        sample_by_answer: evidence
            .by_answer
            .iter()
            .map(|record| record.count)
            .collect(),
        thresholds: [Policy::Fast, Policy::Balanced, Policy::Quality].map(|policy| {
            evidence
                .highest_threshold(max_loss_of(policy))
                .filter(|_| !is_stale)
        }),
        withdrawals: state.epoch,
        version: state.version,
        is_pinned: state.is_pinned,
        skips_judge: state.skips_judge(),
        is_from_a_file: lesson.about.scope == CALIBRATED,
        is_stale,
        versions,
    })
}
