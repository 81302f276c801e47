//! Trains, selects and evaluates heads for one task at a time, on a thread of the lowest priority.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use reflexd_database::{Database, StoreErrorKind};

use super::evidence::Trial;
use super::example::{Example, Split, release_old_validation};
use super::head::{self, Head};
use super::ood::OodDetector;
use super::task::Task;
use super::{selection, store};

const LOWEST_PRIORITY: i32 = 19;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    EvaluateOnly,
    TrainAndEvaluate,
}

/// Starts the thread, and returns its queue.
pub(super) fn spawn(
    folder: PathBuf,
    database: Database,
) -> std::io::Result<mpsc::Sender<Arc<Task>>> {
    let (sender, queue) = mpsc::channel();
    std::thread::Builder::new()
        .name("training".into())
        .spawn(move || run(&folder, &database, &queue))?;
    Ok(sender)
}

fn run(folder: &Path, database: &Database, queue: &mpsc::Receiver<Arc<Task>>) {
    let this_thread = rustix::thread::gettid();
    rustix::process::setpriority_process(Some(this_thread), LOWEST_PRIORITY).ok();

    for task in queue {
        if let Err(error) = update_from_store(folder, &task) {
            tracing::error!("the examples of {} cannot be read: {error}", task.id);
            continue;
        }
        store::save(database, &task);
    }
}

fn update_from_store(folder: &Path, task: &Task) -> Result<(), StoreErrorKind> {
    let mut state = task.state();
    let before = state.clone();
    state.is_queued = false;
    if before.is_training_due() {
        state.new_examples = 0;
    }
    drop(state);

    // A larger certification sample may also show that the judge is not needed.
    let may_drop_judge = before.has_encoder_head()
        && !before.encoder_suffices
        && before.certificate.is_evaluation_due();
    let mode = if before.is_training_due() || may_drop_judge {
        Mode::TrainAndEvaluate
    } else {
        Mode::EvaluateOnly
    };

    // Reading on a connection of its own holds up no write. It is closed at once, so that the
    // writer's connection is the last to close.
    let connection = store::FORMAT.open_to_read(folder)?;
    let examples = store::examples::load_labelled(&connection, &task.id, before.epoch)?;
    let unlabelled = match mode {
        Mode::TrainAndEvaluate => {
            store::examples::load_unlabelled(&connection, &task.id, before.epoch)?
        }
        Mode::EvaluateOnly => Vec::new(),
    };
    drop(connection);

    update(task, examples, &unlabelled, before.revision, mode);
    Ok(())
}

/// Renews the task's head and certificate from its examples, and the embeddings of its `unlabelled`
/// decisions, both newest first. Returns how the resulting scorer did on the certification sample.
/// If the task has moved on from `revision` meanwhile, this changes nothing and returns `None`.
pub(super) fn update(
    task: &Task,
    mut examples: Vec<Example>,
    unlabelled: &[Vec<f32>],
    revision: u64,
    mode: Mode,
) -> Option<Vec<Trial>> {
    let before = task.state().clone();
    let mut scorer = before.head.as_deref();

    let mut selection = None;
    if mode == Mode::TrainAndEvaluate && task.can_have_head() && !before.is_pinned {
        let options = task.info.options;
        examples.retain(|example| example.label < options);
        release_old_validation(&mut examples);
        selection = Some(selection::select(
            &examples,
            unlabelled,
            options,
            scorer,
            !before.skips_judge(),
        ));
    }
    if let Some(selection) = &selection
        && let Some(winner) = &selection.winner
    {
        scorer = Some(&winner.head);
    }

    let sample = evaluate(task, scorer, &examples);
    let ood_detector = match &before.ood_detector {
        Some(current) if selection.is_none() && scorer.is_some() => Some(Arc::clone(current)),
        _ => fit_ood_detector(task, scorer, &examples, &sample).map(Arc::new),
    };

    let mut state = task.state();
    if state.revision != revision {
        return None;
    }
    if let Some(selection) = selection {
        state.encoder_suffices = !selection.needs_judge;
        if let Some(winner) = selection.winner {
            state.certificate.end_test();
            state.latest_version += 1;
            state.version = state.latest_version;
            state.head = Some(Arc::new(winner.head));
            state.unsaved_head_examples = Some(winner.training_examples);
        }
    }
    state
        .certificate
        .evaluate(&sample, task.guaranteed_answers());
    state.ood_detector = ood_detector;
    state.has_unsaved_evidence = true;
    state.revision += 1;
    Some(sample.into_iter().flatten().collect())
}

/// Scores the certification sample. An example that lacks the scorer's inputs gives `None`. Either
/// it was made at a time when they were not computed, which biases nothing, or its state was too
/// long and would be escalated, so that leaving it out errs on the safe side.
fn evaluate(task: &Task, head: Option<&Head>, examples: &[Example]) -> Vec<Option<Trial>> {
    examples
        .iter()
        .filter(|example| example.split == Split::Certification)
        .map(|example| trial(task, head, example))
        .collect()
}

fn trial(task: &Task, head: Option<&Head>, example: &Example) -> Option<Trial> {
    let scores = head::score(head, &example.features)?;
    Some(task.trial(&scores, example.label))
}

/// Only the examples that the scorer gets right are used. An odd state must not count as in
/// distribution merely because it has come before. `sample` is what [`evaluate`] has found.
fn fit_ood_detector(
    task: &Task,
    head: Option<&Head>,
    examples: &[Example],
    sample: &[Option<Trial>],
) -> Option<OodDetector> {
    let mut sample = sample.iter();
    let mut answered_right = Vec::new();
    for example in examples {
        let trial = match example.split {
            Split::Certification => *sample.next()?,
            Split::Validation | Split::Training => trial(task, head, example),
        };
        if trial.is_some_and(|trial| trial.is_right()) {
            answered_right.push(example);
        }
    }
    OodDetector::fit(&answered_right)
}
