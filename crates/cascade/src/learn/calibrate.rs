//! Learns one question from labelled rows, as the server would have from its teacher.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use reflexd_chat::LocalModel;
use reflexd_wire::decisions::{DecisionRequest, LabelledRow};

use super::bound::min_sample_size;
use super::calibration::Calibration;
use super::evidence::{MAX_SAMPLE_SIZE, Trial, answer_limit};
use super::example::{Example, Features, Split};
use super::models::Models;
use super::signature::Signature;
use super::store::examples::ExampleRow;
use super::task::{CALIBRATED_SCOPE, Task, TaskState};
use super::training::{self, Mode};
use super::{Learner, store};
use crate::judge::Judge;

/// Heads are first trained after this many rows. If the encoder is clearly better by then, the
/// judge is not run on the rest.
const ROWS_BEFORE_FIRST_TRAINING: usize = 300;

/// The certification sample has one in this many rows, but at least enough for the usual budget.
pub const ROWS_PER_SAMPLED_ROW: usize = 3;
const USUAL_BUDGET: f64 = 0.02;

/// A file of up to this many rows is all sample.
pub fn min_sampled_rows() -> usize {
    min_sample_size(USUAL_BUDGET)
}

/// A file with at most this many distinct states is taken to list all that there are. A server
/// finds any other state out of distribution.
const MAX_CLOSED_SET_STATES: usize = 50;

/// This is equal for rows that repeat each other.
fn identity(row: &LabelledRow) -> (Arc<str>, String) {
    (Arc::clone(&row.request.state), row.question().json.clone())
}

/// The rows in the order that they are read, which ends with the certification sample.
struct Dataset {
    rows: Vec<LabelledRow>,
    signature: Signature,
    /// The rows' options vary, so there will be a threshold but no head.
    is_pooled: bool,
    is_closed_set: bool,
    sample_start: usize,
}

impl Dataset {
    fn new(mut rows: Vec<LabelledRow>, models: &Models, rng: &mut Rng) -> Self {
        let distinct: HashSet<_> = rows.iter().map(identity).collect();
        let is_closed_set = distinct.len() <= MAX_CLOSED_SET_STATES;
        // The rows are shuffled, since files are often sorted by label.
        rng.shuffle(&mut rows);
        if !is_closed_set {
            keep_repeats_together(&mut rows, rng);
        }

        let mut signature = models.signature(rows[0].question());
        let is_pooled = rows
            .iter()
            .any(|row| models.signature(row.question()).key != signature.key);
        let sample_size = if is_pooled {
            signature = signature.pooled(rows[0].question());
            rows.len()
        } else {
            (rows.len() / ROWS_PER_SAMPLED_ROW).max(min_sampled_rows())
        };
        let sample_start = rows.len().saturating_sub(sample_size.min(MAX_SAMPLE_SIZE));
        Self {
            rows,
            signature,
            is_pooled,
            is_closed_set,
            sample_start,
        }
    }

    /// The indices of the rows to leave out of the sample. They are the repeats of each answer
    /// that has too few distinct rows, since copies of a few must not certify it.
    fn skipped_rows(&self, task: &Task) -> HashSet<usize> {
        if self.is_closed_set || task.guaranteed_answers() == 0 {
            return HashSet::new();
        }

        let mut distinct: HashMap<usize, HashSet<_>> = HashMap::new();
        let mut repeats = HashSet::new();
        for (index, row) in self.rows.iter().enumerate().skip(self.sample_start) {
            let is_new = distinct.entry(row.label).or_default().insert(identity(row));
            if !is_new {
                repeats.insert(index);
            }
        }

        let enough = answer_limit(USUAL_BUDGET).map_or(0, min_sample_size);
        repeats.retain(|&index| distinct[&self.rows[index].label].len() < enough);
        repeats
    }

    fn guaranteed_answer_names(&self, task: &Task) -> Vec<String> {
        let options = &self.rows[0].question().options;
        let guaranteed = self.signature.order.iter().take(task.guaranteed_answers());
        guaranteed
            .map(|&option| options[option].name.clone())
            .collect()
    }
}

impl Learner {
    /// Replaces an earlier calibration of the question, unless that had more rows. There must be
    /// at least one row, and all must have the same instructions. `advance` is called for each.
    pub async fn calibrate(
        self,
        judge: Arc<dyn LocalModel>,
        rows: Vec<LabelledRow>,
        advance: impl Fn(),
    ) -> Result<Calibration, String> {
        // The seed is fixed, so that the same file gives the same result.
        let mut rng = Rng::with_seed(0);
        let judge = Judge::new(judge);
        let dataset = Dataset::new(rows, &self.models, &mut rng);
        let task = self.start_calibrated_task(&dataset)?;

        let examples = self
            .compute_examples(&judge, &dataset, &task, &mut rng, advance)
            .await?;
        let sample = train(&task, &examples);
        let unscored_rows = examples
            .iter()
            .filter(|row| is_unscored_sample(row))
            .count();
        let state = {
            let mut state = task.state();
            state.certificate.decisions = dataset.rows.len() as u64;
            state.examples = dataset.sample_start;
            state.clone()
        };

        let id = task.id.clone();
        let replaced = store::save_with(&self.database, &task, move |connection| {
            store::tasks::delete(connection, &id)?;
            for example in &examples {
                store::examples::insert(connection, &id, example)?;
            }
            Ok(())
        });
        replaced.await.map_err(|error| error.to_string())??;
        self.database.close().await;

        Ok(Calibration {
            id: task.id.clone(),
            inputs: state.head.map(|head| head.inputs.name()),
            sample,
            unscored_rows,
            guaranteed_answers: dataset.guaranteed_answer_names(&task),
            certificate: state.certificate,
        })
    }

    fn start_calibrated_task(&self, dataset: &Dataset) -> Result<Arc<Task>, String> {
        let id = self.task_id(CALIBRATED_SCOPE, "", &dataset.signature);
        if let Some(earlier) = self.tasks().get(&id) {
            let rows = earlier.state().certificate.decisions;
            if rows > dataset.rows.len() as u64 {
                return Err(format!(
                    "{id} was calibrated on {rows} rows; to replace it with fewer, forget it first"
                ));
            }
        }
        let info = self.task_info(CALIBRATED_SCOPE, &dataset.signature);
        Ok(Arc::new(Task::new(id, info, TaskState::default())))
    }

    /// Runs the judge and the encoder on each row, as far as they are needed.
    async fn compute_examples(
        &self,
        judge: &Judge,
        dataset: &Dataset,
        task: &Task,
        rng: &mut Rng,
        advance: impl Fn(),
    ) -> Result<Vec<ExampleRow>, String> {
        let skipped = dataset.skipped_rows(task);
        let mut examples = Vec::new();
        for (index, row) in dataset.rows.iter().enumerate() {
            if skipped.contains(&index) {
                advance();
                continue;
            }
            if index == ROWS_BEFORE_FIRST_TRAINING.min(dataset.sample_start) {
                train(task, &examples);
            }

            let is_sampled = index >= dataset.sample_start;
            let needs_judge = if dataset.is_pooled {
                is_sampled
            } else {
                !task.state().skips_judge()
            };
            let mut features = Features::default();
            if needs_judge {
                features = judge_features(judge, &row.request).await?;
            }
            if !dataset.is_pooled {
                features.set_embedding(&self.encode(&row.request.state));
            }

            let split = if is_sampled {
                Split::Certification
            } else {
                Split::training_or_validation(rng.f64())
            };
            // Each row may have the options in an order of its own.
            let signature = Signature::of_question(row.question());
            examples.push(ExampleRow {
                decision: String::new(),
                epoch: 0,
                split,
                label: signature.label_of(row.label),
                option_hashes: Vec::new(),
                features: signature.reorder(features),
            });
            advance();
        }
        Ok(examples)
    }
}

/// A held-out row would be no test of a head that was trained on a copy of it.
fn keep_repeats_together(rows: &mut [LabelledRow], rng: &mut Rng) {
    let mut sort_keys = HashMap::new();
    rows.sort_by_cached_key(|row| {
        let key = sort_keys.entry(identity(row));
        *key.or_insert_with(|| rng.u64(..))
    });
}

/// The features are empty if the state is too long for the judge.
async fn judge_features(judge: &Judge, request: &DecisionRequest) -> Result<Features, String> {
    let pending = match judge.ask_all(request, "state").pop() {
        Some(Ok(pending)) => pending,
        Some(Err(refusal)) if refusal.overflow.is_none() => return Err(refusal.message),
        _ => return Ok(Features::default()),
    };
    let judgement = pending.wait().await.map_err(|error| error.message)?;
    Ok(Features::from_judgement(&judgement))
}

fn is_unscored_sample(row: &ExampleRow) -> bool {
    row.split == Split::Certification
        && row.features.judge_probabilities.is_empty()
        && row.features.embedding.is_empty()
}

/// Returns how the resulting scorer did on the certification sample.
fn train(task: &Task, rows: &[ExampleRow]) -> Vec<Trial> {
    let mut examples = Vec::new();
    // A server that goes on from these rows reads them newest first too, and so holds out the same.
    for row in rows.iter().rev() {
        if let Some(label) = row.label {
            examples.push(Example {
                split: row.split,
                label,
                features: row.features.clone(),
            });
        }
    }
    let revision = task.state().revision;
    training::update(task, examples, &[], revision, Mode::TrainAndEvaluate).unwrap_or_default()
}
