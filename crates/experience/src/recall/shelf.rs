//! The runs of one owner in memory, and their ranking. No other owner's words bear on it.

use std::collections::HashMap;

use super::standing::{Standing, Wanted};
use super::vector::{Meaning, Vector, VectorTable};
use super::words::{Word, distinct_words};

/// On a scale from zero for an unrelated request to one for the same.
const MIN_SIMILARITY: f32 = 0.2;

#[derive(Default)]
pub(super) struct Shelf {
    /// A deleted run leaves a gap, until the gaps are the majority.
    entries: Vec<Option<Entry>>,
    slots: HashMap<i64, usize>,
    /// The slots of the runs that have each word.
    postings: HashMap<Word, Vec<u32>>,
    vectors: VectorTable,
}

struct Entry {
    run: i64,
    word_count: usize,
    standing: Standing,
}

impl Shelf {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Adds a run, or brings it up to date. Its text never changes.
    pub(super) fn put(&mut self, run: i64, text: &str, standing: Standing, vector: Option<Vector>) {
        let slot = self.slots.get(&run).copied().unwrap_or(self.entries.len());
        if let Some(vector) = &vector {
            self.vectors.set(slot, vector);
        }
        if let Some(Some(entry)) = self.entries.get_mut(slot) {
            entry.standing = standing;
            return;
        }

        let words = distinct_words(text);
        for &word in &words {
            self.postings.entry(word).or_default().push(slot as u32);
        }
        self.slots.insert(run, slot);
        self.entries.push(Some(Entry {
            run,
            word_count: words.len(),
            standing,
        }));
    }

    pub(super) fn retain(&mut self, exists: impl Fn(i64) -> bool) {
        for entry in &mut self.entries {
            if let Some(deleted) = entry.take_if(|entry| !exists(entry.run)) {
                self.slots.remove(&deleted.run);
            }
        }
        if self.entries.len() > 2 * self.len() {
            self.close_gaps();
        }
    }

    fn close_gaps(&mut self) {
        let old_entries = std::mem::take(&mut self.entries);
        let old_vectors = std::mem::take(&mut self.vectors);
        let mut new_slots = vec![None; old_entries.len()];
        for (old_slot, entry) in old_entries.into_iter().enumerate() {
            let Some(entry) = entry else {
                continue;
            };
            let slot = self.entries.len();
            if let Some(vector) = old_vectors.get(old_slot) {
                self.vectors.set(slot, &vector);
            }
            new_slots[old_slot] = Some(slot as u32);
            self.slots.insert(entry.run, slot);
            self.entries.push(Some(entry));
        }
        self.postings.retain(|_, slots| {
            let moved = slots.iter().filter_map(|&slot| new_slots[slot as usize]);
            *slots = moved.collect();
            !slots.is_empty()
        });
    }

    /// The most similar run comes first, and of equals the newest. Runs whose outcome nobody knows
    /// teach little, so they come only if no other is near. A run without a vector goes by its
    /// words alone.
    pub(super) fn nearest(
        &self,
        wanted: &Wanted,
        meaning: Option<&Meaning>,
        count: usize,
    ) -> Vec<i64> {
        let words = distinct_words(&wanted.text);
        let coverage = self.coverage(&words);
        let mut scored = Vec::new();
        let mut unscored = Vec::new();
        for (slot, shared) in coverage.shared.into_iter().enumerate() {
            let Some(entry) = &self.entries[slot] else {
                continue;
            };
            if !wanted.admits(entry.run, &entry.standing) {
                continue;
            }
            // A long text has many words by chance.
            let brevity = words.len() as f32 / entry.word_count.max(words.len()).max(1) as f32;
            let by_meaning = meaning.and_then(|meaning| self.vectors.similarity(slot, meaning));
            let similarity = |total: f32| {
                let by_words = shared / total.max(1.0) * brevity.sqrt();
                by_meaning.map_or(by_words, |by_meaning| by_words.midpoint(by_meaning))
            };
            if similarity(coverage.strict_total) >= MIN_SIMILARITY {
                let list = match entry.standing.reward {
                    Some(_) => &mut scored,
                    None => &mut unscored,
                };
                list.push((similarity(coverage.total), entry.run));
            }
        }

        let mut ranked = if scored.is_empty() { unscored } else { scored };
        let order = |a: &(f32, i64), b: &(f32, i64)| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1));
        if ranked.len() > count {
            ranked.select_nth_unstable_by(count, order);
            ranked.truncate(count);
        }
        ranked.sort_unstable_by(order);
        ranked.into_iter().map(|(_, run)| run).collect()
    }

    fn coverage(&self, words: &[Word]) -> Coverage {
        let mut coverage = Coverage {
            shared: vec![0.0; self.entries.len()],
            total: 0.0,
            strict_total: 0.0,
        };
        for word in words {
            let slots = self.postings.get(word).map_or(&[][..], Vec::as_slice);
            let weight = 1.0 + ((1 + self.entries.len()) as f32 / (1 + slots.len()) as f32).ln();
            coverage.strict_total += weight;
            coverage.total += if slots.is_empty() { 1.0 } else { weight };
            for &slot in slots {
                coverage.shared[slot as usize] += weight;
            }
        }
        coverage
    }
}

/// How much of a request's words each run has, weighted by inverse document frequency.
struct Coverage {
    /// There is a sum for each slot.
    shared: Vec<f32>,
    /// A word that no run has, such as a new id, cannot tell runs apart, so here it weighs little.
    total: f32,
    /// Such words do show that a request is about something else, so here they weigh the most.
    strict_total: f32,
}
