//! Learns one question from labelled rows, as the server would have from its teacher.

use std::sync::Arc;

use reflexd_wire::ApiError;
use reflexd_wire::decisions::Inquiry;

use super::briefing::role_outside_the_sample;
use super::contest::{Example, Role};
use super::evidence::{Trial, least_sample};
use super::head::Features;
use super::lesson::{Lesson, State};
use super::standing::Standing;
use super::store::{self, MOST_EXAMPLES, Specimen};
use super::subject::Subject;
use super::{CALIBRATED, Learner, study};
use crate::Local;
use crate::judge::Judge;

/// After so many rows outside the sample, the judge is dropped if the encoder is clearly better.
const ROWS_OF_THE_FIRST_ROUND: usize = 300;

/// The sample is a third of the rows, but if there are few, enough for this budget.
const USUAL_BUDGET: f64 = 0.02;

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
}

impl Calibration {
    /// The certified threshold, and the share of kept answers that a server would then audit.
    pub fn terms(&self, max_loss: f64) -> Option<(f64, f64)> {
        let mut standing = Standing::default();
        standing.decisions = u64::MAX;
        standing.look(&self.sample, self.sample.len());
        Some((standing.evidence.threshold(max_loss)?, standing.sample_rate(max_loss)))
    }

    pub fn least_sample(max_loss: f64) -> usize {
        least_sample(max_loss)
    }
}

impl Learner {
    /// Replaces an earlier calibration of the question, unless that had more rows. `rows` is not empty, and all have the same instructions.
    pub async fn calibrate(
        &self,
        judge: Arc<dyn Local>,
        mut rows: Vec<LabelledRow>,
        advance: impl Fn(),
    ) -> Result<Calibration, String> {
        // Files are often sorted by label. The seed is fixed so that the same file gives the same result.
        let (judge, mut lots) = (Judge::new(judge), fastrand::Rng::with_seed(0));
        lots.shuffle(&mut rows);
        let subjects: Vec<Subject> = rows.iter().map(|row| Subject::of_question(&row.inquiry.questions[0])).collect();
        let is_pooled = subjects.iter().any(|subject| subject.key != subjects[0].key);
        let subject = if is_pooled { subjects[0].pooled(&rows[0].inquiry.questions[0]) } else { subjects[0].clone() };
        let sample_size = if is_pooled { rows.len() } else { (rows.len() / 3).max(least_sample(USUAL_BUDGET)) };
        let sample_start = rows.len().saturating_sub(sample_size.min(MOST_EXAMPLES));
        let lesson = Arc::new(Lesson::new(self.id(CALIBRATED, "", &subject), CALIBRATED, &subject, State::default()));

        let earlier = self.lessons().get(&lesson.id).map_or(0, |earlier| earlier.state().standing.decisions);
        if earlier > rows.len() as u64 {
            return Err(format!(
                "{} was calibrated on {earlier} rows; to replace it with fewer, forget it first",
                lesson.id
            ));
        }

        let mut specimens: Vec<Specimen> = Vec::new();
        for (index, (row, own)) in rows.iter().zip(subjects).enumerate() {
            if index == ROWS_OF_THE_FIRST_ROUND.min(sample_start) {
                revise(&lesson, &specimens);
            }
            let needs_judge = if is_pooled { index >= sample_start } else { !lesson.state().skips_judge() };
            let mut features = if needs_judge { read(&judge, &row.inquiry).await? } else { Features::default() };
            features.sentence = if is_pooled { Vec::new() } else { self.encode(&row.inquiry.state) };
            let role = if index >= sample_start { Role::Sample } else { role_outside_the_sample(lots.f64()) };
            let (label, features) = (own.label(row.label), own.sorted(features));
            specimens.push(Specimen { decision: String::new(), epoch: 0, role, label, marks: Vec::new(), features });
            advance();
        }
        let sample = revise(&lesson, &specimens);
        let is_unread = |each: &&Specimen| {
            each.role == Role::Sample && each.features.judged.is_empty() && each.features.sentence.is_empty()
        };
        let unread = specimens.iter().filter(is_unread).count();
        let inputs = {
            let mut state = lesson.state();
            state.standing.decisions = rows.len() as u64;
            state.taught = sample_start;
            state.head.as_ref().map(|head| head.inputs.name())
        };
        let id = lesson.id.clone();
        let replace = move |open: &rusqlite::Connection| {
            store::delete(open, &id)?;
            specimens.iter().try_for_each(|specimen| store::add(open, &id, specimen))
        };
        self.write(&lesson, replace).await.map_err(|error| error.to_string())??;
        Ok(Calibration { id: lesson.id.clone(), inputs, sample, unread })
    }
}

/// Empty for a state that is too long.
async fn read(judge: &Judge, inquiry: &Inquiry) -> Result<Features, String> {
    let reading = match judge.ask_all(inquiry, "state").pop() {
        Some(Ok(asked)) => asked.read().await,
        Some(Err(refusal)) if refusal.overflow.is_none() => Err(refusal),
        _ => return Ok(Features::default()),
    };
    reading.map(|reading| reading.features()).map_err(|error: ApiError| error.message)
}

fn revise(lesson: &Lesson, specimens: &[Specimen]) -> Vec<Trial> {
    let example =
        |each: &Specimen| Some(Example { role: each.role, label: each.label?, features: each.features.clone() });
    let revision = lesson.state().revision;
    study::revise(lesson, specimens.iter().filter_map(example).collect(), revision, true).unwrap_or_default()
}
