//! Fits, chooses and certifies for one lesson at a time, on a thread that yields to all others.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use super::contest::{self, Example, Role};
use super::evidence::Trial;
use super::familiarity::Familiarity;
use super::head::{self, Head};
use super::lesson::Lesson;
use super::store;
use crate::database::{self, Database, Problem};

const LOWEST_PRIORITY: i32 = 19;

pub(super) fn spawn(
    folder: PathBuf,
    database: Database,
) -> std::io::Result<mpsc::Sender<Arc<Lesson>>> {
    let (sender, queue) = mpsc::channel::<Arc<Lesson>>();
    let run = move || {
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), LOWEST_PRIORITY).ok();
        for lesson in queue {
            match study(&folder, &lesson) {
                Ok(()) => drop(super::write(&database, &lesson, |_| Ok(()))),
                Err(error) => {
                    tracing::error!("the examples of {} cannot be read: {error}", lesson.id)
                }
            }
        }
    };
    std::thread::Builder::new()
        .name("study".into())
        .spawn(run)
        .map(|_| sender)
}

fn study(folder: &Path, lesson: &Lesson) -> Result<(), Problem> {
    let before = {
        let mut state = lesson.state();
        let before = state.clone();
        state.is_queued = false;
        state.news = if before.is_fit_due() { 0 } else { state.news };
        before
    };
    // No write waits for a connection of its own. It is closed at once, so that the writer's is the last to close.
    let examples = store::examples(
        &database::open_to_read(folder, &store::FORMAT)?,
        &lesson.id,
        before.epoch,
    )?;
    // A larger sample may also show that the judge is not needed.
    let may_drop_judge =
        before.has_encoder_head() && !before.encoder_suffices && before.standing.is_look_due();
    revise(
        lesson,
        examples,
        before.revision,
        before.is_fit_due() || may_drop_judge,
    );
    Ok(())
}

/// Returns how the scorer that is now in force did on the sample, unless the lesson has moved on from `revision`.
pub(super) fn revise(
    lesson: &Lesson,
    mut examples: Vec<Example>,
    revision: u64,
    may_fit: bool,
) -> Option<Vec<Trial>> {
    let before = lesson.state().clone();
    let outcome = (may_fit && lesson.takes_heads() && !before.is_pinned).then(|| {
        examples.retain(|example| example.label < lesson.about.options);
        contest::hold(
            &examples,
            lesson.about.options,
            before.head.as_deref(),
            !before.skips_judge(),
        )
    });
    let winner = outcome.as_ref().and_then(|outcome| outcome.winner.as_ref());
    let scorer = winner.map(|(head, _)| head).or(before.head.as_deref());
    let sample = trials(lesson, scorer, &examples);
    let familiarity = match &before.familiarity {
        Some(known) if outcome.is_none() && scorer.is_some() => Some(Arc::clone(known)),
        _ => familiarity(lesson, scorer, &examples).map(Arc::new),
    };

    let mut state = lesson.state();
    if state.revision != revision {
        return None;
    }
    if let Some(outcome) = outcome {
        state.encoder_suffices = !outcome.needs_judge;
        if let Some((head, examples)) = outcome.winner {
            state.standing.end_test();
            state.latest_version += 1;
            state.version = state.latest_version;
            (state.head, state.new_head) = (Some(Arc::new(head)), Some(examples));
        }
    }
    state.standing.look(&sample, lesson.promised_answers());
    state.familiarity = familiarity;
    state.has_new_evidence = true;
    state.revision += 1;
    Some(sample.into_iter().flatten().collect())
}

/// An example may lack the scorer's inputs because of when it was made, which biases nothing. Or its state was too long,
/// and would be escalated: to leave that out errs on the safe side.
fn trials(lesson: &Lesson, head: Option<&Head>, examples: &[Example]) -> Vec<Option<Trial>> {
    let sample = examples
        .iter()
        .filter(|example| example.role == Role::Sample);
    sample.map(|example| trial(lesson, head, example)).collect()
}

fn trial(lesson: &Lesson, head: Option<&Head>, example: &Example) -> Option<Trial> {
    Some(lesson.trial(&head::score(head, &example.features)?, example.label))
}

/// An odd state must not become familiar merely by having come before, while the scorer still gets it wrong.
fn familiarity(lesson: &Lesson, head: Option<&Head>, examples: &[Example]) -> Option<Familiarity> {
    let is_mastered =
        |example: &&Example| trial(lesson, head, example).is_some_and(|trial| trial.is_right());
    Familiarity::of(&examples.iter().filter(is_mastered).collect::<Vec<_>>())
}
