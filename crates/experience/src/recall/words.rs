//! Splits a text into the words that runs are compared by.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeInclusive;

/// A few runs are too few to show that these words are common. The list is sorted.
const STOP_WORDS: [&str; 35] = [
    "a", "an", "and", "are", "as", "at", "be", "by", "can", "do", "for", "from", "has", "have",
    "how", "i", "if", "in", "is", "it", "me", "my", "of", "on", "or", "please", "that", "the",
    "this", "to", "was", "we", "what", "with", "you",
];

/// Chinese and Japanese have no spaces, so each of their characters counts as a word.
const UNSPACED: RangeInclusive<char> = '\u{2e80}'..='\u{9fff}';

/// The hash of a word or a name. It is kept only in memory, so it may differ between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Word(u64);

impl Word {
    pub(crate) fn new(text: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(text))
    }
}

pub(super) fn distinct_words(text: &str) -> Vec<Word> {
    let mut spaced = String::new();
    for character in text.to_lowercase().chars() {
        if UNSPACED.contains(&character) {
            spaced.extend([' ', character, ' ']);
        } else {
            spaced.push(character);
        }
    }

    let mut words = Vec::new();
    for word in spaced.split(|c: char| !c.is_alphanumeric()) {
        if !word.is_empty() && STOP_WORDS.binary_search(&word).is_err() {
            words.push(Word::new(word));
        }
    }
    words.sort_unstable();
    words.dedup();
    words
}

#[cfg(test)]
mod tests {
    use super::{STOP_WORDS, distinct_words};

    #[test]
    fn case_order_marks_and_stop_words_do_not_count() {
        let words = distinct_words("Fix the CAFÉ's test: 修复测试, test!");
        assert_eq!(words, distinct_words("试 测 复 修 test s café fix"));
        assert_eq!(words.len(), 8);
        assert_eq!(distinct_words(&STOP_WORDS.join(" ")), []);
    }
}
