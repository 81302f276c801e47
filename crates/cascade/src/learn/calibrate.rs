//! Learns one question from labelled rows, as the server would have from its teacher.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use reflexd_chat::{ApiError, LocalModel};
use reflexd_wire::decisions::Inquiry;

use super::bound::least_sample;
use super::briefing::role_outside_the_sample;
use super::contest::{Example, Role};
use super::evidence::{MOST_SAMPLED, Trial, answer_limit};
use super::head::Features;
use super::lesson::{Lesson, State};
use super::standing::Standing;
use super::store::{self, Specimen};
use super::subject::Subject;
use super::{CALIBRATED, Learner, study};
use crate::judge::Judge;

/// After so many rows outside the sample, the judge is dropped if the encoder is clearly better.
const ROWS_OF_THE_FIRST_ROUND: usize = 300;

/// The sample is a third of the rows, but if there are few, enough for this budget.
const USUAL_BUDGET: f64 = 0.02;

/// A file with no more distinct states is taken to list all that there are. A server finds any other unfamiliar.
const MOST_STATES_OF_A_CLOSED_SET: usize = 50;

pub struct LabelledRow {
    /// With one question.
    pub inquiry: Inquiry,
    /// The index of its right option.
    pub label: usize,
}

pub struct Calibration {
    pub id: String,
    /// Those of the head, if one beat the judge alone.
    pub inputs: Option<&'static str>,
    /// The rows that were held out.
    pub sample: Vec<Trial>,
    /// The rows that neither the judge nor the encoder could take.
    pub unread: usize,
    /// The names of the answers that have promises of their own, in the order of the evidence.
    promised_answers: Vec<String>,
    standing: Standing,
}

/// What a server would do under one budget.
pub struct Terms {
    /// The highest of any answer.
    pub threshold: f64,
    /// The share of the kept answers that would be audited.
    pub audited: f64,
}

/// Why nothing is certified under one budget.
pub struct Shortfall<'a> {
    /// The answer that has too few held-out rows. `None` if there are too few in all.
    pub answer: Option<&'a str>,
    pub rows: usize,
    pub needed: usize,
}

impl Calibration {
    pub fn terms(&self, max_loss: f64) -> Result<Terms, Shortfall<'_>> {
        let evidence = &self.standing.evidence;
        if let Some(threshold) = evidence.highest_threshold(max_loss) {
            return Ok(Terms {
                threshold,
                audited: self.standing.sample_rate(max_loss),
            });
        }
        let rarest = evidence
            .by_answer
            .iter()
            .zip(&self.promised_answers)
            .min_by_key(|(record, _)| record.count);
        Err(match rarest.zip(answer_limit(max_loss)) {
            Some(((record, name), limit)) if evidence.overall.is_large_enough(max_loss) => {
                Shortfall {
                    answer: Some(name),
                    rows: record.count,
                    needed: least_sample(limit),
                }
            }
            _ => Shortfall {
                answer: None,
                rows: evidence.overall.count,
                needed: least_sample(max_loss),
            },
        })
    }

    pub fn keeps(&self, max_loss: f64, trial: &Trial) -> bool {
        self.standing
            .evidence
            .threshold(max_loss, trial.answer)
            .is_some_and(|threshold| trial.probability >= threshold)
    }
}

impl Learner {
    /// Replaces an earlier calibration of the question, unless that had more rows. `rows` is not empty, and all have the same instructions.
    pub async fn calibrate(
        self,
        judge: Arc<dyn LocalModel>,
        mut rows: Vec<LabelledRow>,
        advance: impl Fn(),
    ) -> Result<Calibration, String> {
        // Files are often sorted by label. The seed is fixed so that the same file gives the same result.
        let (judge, mut lots) = (Judge::new(judge), fastrand::Rng::with_seed(0));
        let is_closed_set =
            rows.iter().map(identity).collect::<HashSet<_>>().len() <= MOST_STATES_OF_A_CLOSED_SET;
        lots.shuffle(&mut rows);
        if !is_closed_set {
            keep_repeats_together(&mut rows, &mut lots);
        }
        let subjects: Vec<Subject> = rows
            .iter()
            .map(|row| Subject::of_question(&row.inquiry.questions[0]))
            .collect();
        let is_pooled = subjects
            .iter()
            .any(|subject| subject.key != subjects[0].key);
        let subject = if is_pooled {
            subjects[0].pooled(&rows[0].inquiry.questions[0])
        } else {
            subjects[0].clone()
        };
        let sample_size = if is_pooled {
            rows.len()
        } else {
            (rows.len() / 3).max(least_sample(USUAL_BUDGET))
        };
        let sample_start = rows.len().saturating_sub(sample_size.min(MOST_SAMPLED));
        let about = self.about(CALIBRATED, &subject);
        let lesson = Arc::new(Lesson::new(
            self.id(CALIBRATED, "", &subject),
            about,
            State::default(),
        ));

        let earlier = self
            .lessons()
            .get(&lesson.id)
            .map_or(0, |earlier| earlier.state().standing.decisions);
        if earlier > rows.len() as u64 {
            return Err(format!(
                "{} was calibrated on {earlier} rows; to replace it with fewer, forget it first",
                lesson.id
            ));
        }

        let is_padded = match lesson.promised_answers() {
            1.. if !is_closed_set => padding(&rows[sample_start..]),
            _ => Vec::new(),
        };
        let mut specimens: Vec<Specimen> = Vec::new();
        for (index, (row, own)) in rows.iter().zip(subjects).enumerate() {
            if index
                .checked_sub(sample_start)
                .and_then(|place| is_padded.get(place))
                == Some(&true)
            {
                advance();
                continue;
            }
            if index == ROWS_OF_THE_FIRST_ROUND.min(sample_start) {
                revise(&lesson, &specimens);
            }
            let needs_judge = if is_pooled {
                index >= sample_start
            } else {
                !lesson.state().skips_judge()
            };
            let mut features = if needs_judge {
                read(&judge, &row.inquiry).await?
            } else {
                Features::default()
            };
            if !is_pooled {
                features.add(&self.encode(&row.inquiry.state));
            }
            let role = if index >= sample_start {
                Role::Sample
            } else {
                role_outside_the_sample(lots.f64())
            };
            let (label, features) = (own.label(row.label), own.sorted(features));
            specimens.push(Specimen {
                decision: String::new(),
                epoch: 0,
                role,
                label,
                marks: Vec::new(),
                features,
            });
            advance();
        }
        let sample = revise(&lesson, &specimens);
        let is_unread = |each: &&Specimen| {
            each.role == Role::Sample
                && each.features.judged.is_empty()
                && each.features.sentence.is_empty()
        };
        let unread = specimens.iter().filter(is_unread).count();
        let State { head, standing, .. } = {
            let mut state = lesson.state();
            state.standing.decisions = rows.len() as u64;
            state.taught = sample_start;
            state.clone()
        };
        let inputs = head.map(|head| head.inputs.name());
        let name = |&option: &usize| rows[0].inquiry.questions[0].options[option].name.clone();
        let promised_answers = subject
            .order
            .iter()
            .take(lesson.promised_answers())
            .map(name)
            .collect();
        let id = lesson.id.clone();
        let replace = move |open: &rusqlite::Connection| {
            store::delete(open, &id)?;
            specimens
                .iter()
                .try_for_each(|specimen| store::add(open, &id, specimen))
        };
        self.write(&lesson, replace)
            .await
            .map_err(|error| error.to_string())??;
        self.database.close().await;
        Ok(Calibration {
            id: lesson.id.clone(),
            inputs,
            sample,
            unread,
            promised_answers,
            standing,
        })
    }
}

/// The same for rows that repeat each other.
fn identity(row: &LabelledRow) -> (Arc<str>, String) {
    (
        Arc::clone(&row.inquiry.state),
        row.inquiry.questions[0].json.clone(),
    )
}

/// With a twin among the rows that a head was fitted on, a row would be no test of it.
fn keep_repeats_together(rows: &mut [LabelledRow], lots: &mut fastrand::Rng) {
    let mut lot_of_each = HashMap::new();
    rows.sort_by_cached_key(|row| {
        *lot_of_each
            .entry(identity(row))
            .or_insert_with(|| lots.u64(..))
    });
}

/// Marks the repeats of each answer that has too few distinct rows, since copies of a few must not certify it.
fn padding(sample: &[LabelledRow]) -> Vec<bool> {
    let mut distinct: HashMap<usize, HashSet<_>> = HashMap::new();
    let is_repeat: Vec<bool> = sample
        .iter()
        .map(|row| !distinct.entry(row.label).or_default().insert(identity(row)))
        .collect();
    let enough = answer_limit(USUAL_BUDGET).map_or(0, least_sample);
    sample
        .iter()
        .zip(is_repeat)
        .map(|(row, is_repeat)| is_repeat && distinct[&row.label].len() < enough)
        .collect()
}

/// Empty for a state that is too long.
async fn read(judge: &Judge, inquiry: &Inquiry) -> Result<Features, String> {
    let reading = match judge.ask_all(inquiry, "state").pop() {
        Some(Ok(asked)) => asked.read().await,
        Some(Err(refusal)) if refusal.overflow.is_none() => Err(refusal),
        _ => return Ok(Features::default()),
    };
    reading
        .map(|reading| reading.features())
        .map_err(|error: ApiError| error.message)
}

fn revise(lesson: &Lesson, specimens: &[Specimen]) -> Vec<Trial> {
    let example = |each: &Specimen| {
        Some(Example {
            role: each.role,
            label: each.label?,
            features: each.features.clone(),
        })
    };
    let revision = lesson.state().revision;
    study::revise(
        lesson,
        specimens.iter().filter_map(example).collect(),
        revision,
        true,
    )
    .unwrap_or_default()
}
