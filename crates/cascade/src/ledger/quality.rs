//! Sums up how a question's local answers have compared with the teacher's.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use reflexd_database::StoreError;
use rusqlite::params;
use serde::Serialize;

use super::reader::LedgerReader;

/// The figures rest on the newer half of the sample, up to this size. The older half was answered
/// by heads that have since been replaced.
const MAX_SAMPLE: u32 = 2000;
const MAX_DISAGREEMENTS: u32 = 20;
const CURVE_POINTS: usize = 20;

/// The names of these fields are those of `/v1/heads`.
#[derive(Serialize)]
pub struct Quality {
    sample: usize,
    agreement: Option<f64>,
    /// By the teacher's answer, with the commonest first.
    answers: Vec<AnswerAgreement>,
    /// The cells that are not empty, with the largest first.
    confusion: Vec<Cell>,
    curve: Vec<CurvePoint>,
    /// The newest comes first.
    disagreements: Vec<Disagreement>,
}

#[derive(Serialize)]
struct AnswerAgreement {
    teacher: String,
    count: usize,
    agreement: f64,
}

#[derive(Serialize)]
struct Cell {
    teacher: String,
    local: String,
    count: usize,
}

#[derive(Debug, PartialEq, Serialize)]
struct CurvePoint {
    threshold: f64,
    kept: f64,
    loss: f64,
}

#[derive(Serialize)]
struct Disagreement {
    id: String,
    /// Seconds since the Unix epoch.
    time: i64,
    teacher: String,
    local: String,
    probability: f64,
    kept: bool,
    corrected: bool,
}

struct Sampled {
    probability: f64,
    answer: u16,
    label: u16,
}

impl LedgerReader {
    /// `names` are those of the head's options. One that is missing is given by its number.
    pub fn quality(&self, head: &str, names: &[String]) -> Result<Quality, StoreError> {
        let query = "SELECT probability, answer, label FROM comparisons
            WHERE head = ? AND sampled ORDER BY rowid DESC LIMIT ?";
        let mut sample = self.query_all(query, params![head, 2 * MAX_SAMPLE], |row| {
            Ok(Sampled {
                probability: row.get(0)?,
                answer: row.get(1)?,
                label: row.get(2)?,
            })
        })?;
        sample.truncate(sample.len().div_ceil(2));

        let agreeing = sample
            .iter()
            .filter(|each| each.answer == each.label)
            .count();
        Ok(Quality {
            sample: sample.len(),
            agreement: (!sample.is_empty()).then(|| agreeing as f64 / sample.len() as f64),
            answers: answers(&sample, names),
            confusion: confusion(&sample, names),
            curve: curve(sample),
            disagreements: self.disagreements(head, names)?,
        })
    }

    fn disagreements(&self, head: &str, names: &[String]) -> Result<Vec<Disagreement>, StoreError> {
        let query = "SELECT * FROM comparisons
            WHERE head = ? AND answer != label ORDER BY rowid DESC LIMIT ?";
        self.query_all(query, params![head, MAX_DISAGREEMENTS], |row| {
            Ok(Disagreement {
                id: row.get("id")?,
                time: row.get::<_, i64>("time")? / 1000,
                teacher: name(names, row.get("label")?),
                local: name(names, row.get("answer")?),
                probability: row.get("probability")?,
                kept: row.get("kept")?,
                corrected: row.get("corrected")?,
            })
        })
    }
}

fn name(names: &[String], option: u16) -> String {
    let index = usize::from(option);
    names
        .get(index)
        .cloned()
        .unwrap_or_else(|| format!("#{}", index + 1))
}

fn answers(sample: &[Sampled], names: &[String]) -> Vec<AnswerAgreement> {
    let mut tallies: BTreeMap<u16, (usize, usize)> = BTreeMap::new();
    for each in sample {
        let (count, agreeing) = tallies.entry(each.label).or_default();
        *count += 1;
        *agreeing += usize::from(each.answer == each.label);
    }

    let mut answers = Vec::new();
    for (label, (count, agreeing)) in tallies {
        answers.push(AnswerAgreement {
            teacher: name(names, label),
            count,
            agreement: agreeing as f64 / count as f64,
        });
    }
    answers.sort_by_key(|answer| Reverse(answer.count));
    answers
}

fn confusion(sample: &[Sampled], names: &[String]) -> Vec<Cell> {
    let mut counts: BTreeMap<(u16, u16), usize> = BTreeMap::new();
    for each in sample {
        *counts.entry((each.label, each.answer)).or_default() += 1;
    }

    let mut cells = Vec::new();
    for ((label, answer), count) in counts {
        cells.push(Cell {
            teacher: name(names, label),
            local: name(names, answer),
            count,
        });
    }
    cells.sort_by_key(|cell| Reverse(cell.count));
    cells
}

/// Gives the threshold for each of several even steps in the kept share. A threshold keeps all
/// answers of its own probability, so a point may lie beyond its step.
fn curve(mut sample: Vec<Sampled>) -> Vec<CurvePoint> {
    if sample.is_empty() {
        return Vec::new();
    }
    sample.sort_by(|a, b| b.probability.total_cmp(&a.probability));
    let size = sample.len();

    let mut points = Vec::new();
    for step in 1..=CURVE_POINTS {
        let threshold = sample[(step * size).div_ceil(CURVE_POINTS) - 1].probability;
        let kept = &sample[..sample.partition_point(|each| each.probability >= threshold)];
        let lost = kept.iter().filter(|each| each.answer != each.label).count();
        points.push(CurvePoint {
            threshold,
            kept: kept.len() as f64 / size as f64,
            loss: lost as f64 / size as f64,
        });
    }
    points.dedup();
    points
}

#[cfg(test)]
mod tests {
    use super::{Sampled, curve};

    #[test]
    fn the_curve_keeps_answers_of_one_probability_together() {
        let sample = [(0.6, 1), (0.9, 0), (0.8, 1), (0.8, 0)].map(|(probability, label)| Sampled {
            probability,
            answer: 0,
            label,
        });
        let points = curve(sample.into());
        let points: Vec<_> = points
            .iter()
            .map(|at| (at.threshold, at.kept, at.loss))
            .collect();
        assert_eq!(
            points,
            [(0.9, 0.25, 0.0), (0.8, 0.75, 0.25), (0.6, 1.0, 0.5)]
        );
    }
}
