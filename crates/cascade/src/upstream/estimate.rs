//! Estimates what a tier would have counted for a request that it never got, from what it has counted for others.
//!
//! Its tokenizer, what it adds to a prompt, how long it reasons and whether it caches are all its own, and can make
//! a call cost several times what the request's size suggests.

use std::sync::{Mutex, PoisonError};

use quick_cache::unsync::Cache;
use reflexd_chat::{Conversation, Usage};
use reflexd_wire::decisions::Inquiry;

use super::usage::{BYTES_PER_TOKEN, IMAGE_TOKENS};

/// What an observation counts for after each later one.
const DECAY: f64 = 0.995;

const TOKENS_PER_ANSWER: usize = 8;

/// The sizes must differ by about so many bytes before their own slope outweighs the usual one.
const TELLING_BYTES: f64 = 50.0;

const MOST_TOPICS: usize = 1024;

/// Which requests are alike, from the most alike to the least.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Topic {
    /// The audits of some questions or of turns, which unlike escalations are a fair sample of what stays local.
    Audits(Option<blake3::Hash>),
    Questions(blake3::Hash),
    Decisions,
    Turns,
}

/// A request, as far as its cost goes.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    /// A hash of them. `None` for a chat turn.
    questions: Option<blake3::Hash>,
    bytes: usize,
    answers: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Answer,
    Audit,
}

/// A least-squares line in which recent points count most.
#[derive(Default)]
struct Line {
    weight: f64,
    mean_x: f64,
    mean_y: f64,
    /// Sums about those means.
    squares: f64,
    products: f64,
}

#[derive(Default)]
struct Observed {
    input_by_bytes: Line,
    output_by_answers: Line,
    /// Sums of tokens.
    input: f64,
    cached: f64,
    written: f64,
    best_cached_share: f64,
}

pub(super) struct Estimator(Mutex<Cache<Topic, Observed>>);

impl Outline {
    pub(crate) fn of_inquiry(inquiry: &Inquiry) -> Self {
        let mut questions = blake3::Hasher::new();
        for question in &inquiry.questions {
            questions.update(question.json.as_bytes());
        }
        let bytes = inquiry.state.len() + questions.count() as usize;
        Self {
            questions: Some(questions.finalize()),
            bytes,
            answers: inquiry.questions.len(),
        }
    }

    pub(crate) fn of_turn(conversation: &Conversation) -> Self {
        let tools = conversation
            .tools
            .iter()
            .map(|tool| tool.parameters.to_string().len());
        let images = conversation.images().count() * IMAGE_TOKENS * BYTES_PER_TOKEN;
        Self {
            questions: None,
            bytes: conversation.text_bytes() + tools.sum::<usize>() + images,
            answers: 1,
        }
    }

    /// For where the tier has counted nothing yet.
    pub(crate) fn guess(self) -> Usage {
        let generated_tokens = TOKENS_PER_ANSWER * self.answers;
        Usage {
            prompt_tokens: self.bytes / BYTES_PER_TOKEN,
            generated_tokens,
            ..Usage::default()
        }
    }

    fn topics(self, occasion: Occasion) -> Vec<Topic> {
        let mut topics = match self.questions {
            Some(questions) => vec![Topic::Questions(questions), Topic::Decisions],
            None => vec![Topic::Turns],
        };
        if occasion == Occasion::Audit {
            topics.insert(0, Topic::Audits(self.questions));
        }
        topics
    }
}

impl Line {
    fn add(&mut self, x: usize, y: usize) {
        let (x, y) = (x as f64, y as f64);
        let from_the_old_mean = x - self.mean_x;
        self.weight = DECAY * self.weight + 1.0;
        self.mean_x += from_the_old_mean / self.weight;
        self.mean_y += (y - self.mean_y) / self.weight;
        self.squares = DECAY * self.squares + from_the_old_mean * (x - self.mean_x);
        self.products = DECAY * self.products + from_the_old_mean * (y - self.mean_y);
    }

    /// The slope stays near `usual_slope` until the points are further apart than `telling`.
    fn at(&self, x: usize, usual_slope: f64, telling: f64) -> f64 {
        let slope =
            (self.products + telling.powi(2) * usual_slope) / (self.squares + telling.powi(2));
        (self.mean_y + slope.max(0.0) * (x as f64 - self.mean_x)).max(1.0)
    }
}

fn cached_share(usage: Usage) -> f64 {
    usage.cached_tokens as f64 / usage.prompt_tokens.max(1) as f64
}

impl Observed {
    fn add(&mut self, outline: Outline, usage: Usage) {
        self.input_by_bytes.add(outline.bytes, usage.prompt_tokens);
        self.output_by_answers
            .add(outline.answers, usage.generated_tokens);
        self.input = DECAY * self.input + usage.prompt_tokens as f64;
        self.cached = DECAY * self.cached + usage.cached_tokens as f64;
        self.written = DECAY * self.written + usage.cache_write_tokens as f64;
        self.best_cached_share = self.best_cached_share.max(cached_share(usage));
    }

    fn estimate(&self, outline: Outline, guess: Usage) -> Usage {
        let input =
            self.input_by_bytes
                .at(outline.bytes, 1.0 / BYTES_PER_TOKEN as f64, TELLING_BYTES);
        let output = self
            .output_by_answers
            .at(outline.answers, TOKENS_PER_ANSWER as f64, 1.0);
        // With all the traffic its cache would hit as the local one did, but only as far as it has shown that it can.
        let cached = input
            * cached_share(guess)
                .min(self.best_cached_share)
                .max(self.cached / self.input.max(1.0));
        let written = (input - cached) * self.written / (self.input - self.cached).max(1.0);
        Usage {
            prompt_tokens: input.round() as usize,
            cached_tokens: cached.round() as usize,
            cache_write_tokens: written as usize,
            generated_tokens: output.round() as usize,
            reasoning_tokens: 0,
        }
    }
}

impl Default for Estimator {
    fn default() -> Self {
        Self(Mutex::new(Cache::new(MOST_TOPICS)))
    }
}

impl Estimator {
    pub(super) fn observe(&self, outline: Outline, occasion: Occasion, usage: Usage) {
        let mut topics = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for topic in outline.topics(occasion) {
            if topics.peek(&topic).is_none() {
                topics.insert(topic, Observed::default());
            }
            if let Some(mut observed) = topics.get_mut(&topic) {
                observed.add(outline, usage);
            }
        }
    }

    /// `guess` stands until the tier has answered anything of the kind.
    pub(super) fn estimate(&self, outline: Outline, guess: Usage) -> Usage {
        let topics = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let most_alike = outline
            .topics(Occasion::Audit)
            .into_iter()
            .find_map(|topic| topics.get(&topic));
        most_alike.map_or(guess, |observed| observed.estimate(outline, guess))
    }
}

#[cfg(test)]
mod tests {
    use super::{Estimator, Occasion, Outline, Usage};

    fn turn(bytes: usize) -> Outline {
        Outline {
            questions: None,
            bytes,
            answers: 1,
        }
    }

    fn usage(prompt_tokens: usize, cached_tokens: usize, generated_tokens: usize) -> Usage {
        Usage {
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            ..Usage::default()
        }
    }

    #[test]
    fn it_finds_what_a_tier_adds_and_takes_the_length_of_a_reply_from_audits() {
        let estimator = Estimator::default();
        assert_eq!(
            estimator.estimate(turn(100), usage(1, 0, 2)),
            usage(1, 0, 2)
        );
        for bytes in [1000, 9000, 5000] {
            estimator.observe(turn(bytes), Occasion::Audit, usage(300 + bytes / 2, 0, 40));
            estimator.observe(
                turn(bytes),
                Occasion::Answer,
                usage(300 + bytes / 2, 0, 900),
            );
        }
        assert_eq!(
            estimator.estimate(turn(20_000), usage(100, 90, 2)),
            usage(10_300, 0, 40)
        );
    }

    #[test]
    fn local_cache_hits_count_only_as_far_as_the_tier_has_had_any() {
        let estimator = Estimator::default();
        for cached in [0, 800] {
            estimator.observe(turn(4000), Occasion::Answer, usage(1000, cached, 1));
        }
        let cached = |local| {
            estimator
                .estimate(turn(4000), usage(100, local, 1))
                .cached_tokens
        };
        assert_eq!([0, 60, 99].map(cached), [401, 600, 800]);
    }
}
