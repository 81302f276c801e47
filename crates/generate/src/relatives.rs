//! The latest prompts with their replies. The cache forgets what it has evicted, so a miss is explained from these.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_step::{Scope, Token};

const MOST_TEXTS: usize = 1024;
const MOST_TOKENS: usize = 4 << 20;

/// So many of those with the longest common prefix are tested for being close.
const CANDIDATES: usize = 8;

/// Two texts go on alike if so many tokens of each share half their runs, or enough of them.
const COMPARED_TOKENS: usize = 2048;
const RUN_TOKENS: usize = 4;
const ENOUGH_RUNS: usize = 128;

/// Newest first.
#[derive(Default)]
pub(super) struct Relatives(Mutex<VecDeque<(Scope, Arc<[Token]>)>>);

/// What earlier requests had in common with a prompt.
#[derive(Default)]
pub(super) struct Kinship {
    /// The longest common prefix with any.
    pub(super) shared: usize,
    /// A close one that parts from the prompt, and where.
    pub(super) parting: Option<(Arc<[Token]>, usize)>,
}

fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    const STRIDE: usize = 64;
    let start = a
        .chunks_exact(STRIDE)
        .zip(b.chunks_exact(STRIDE))
        .take_while(|(a, b)| a == b)
        .count()
        * STRIDE;
    start
        + a[start..]
            .iter()
            .zip(&b[start..])
            .take_while(|(a, b)| a == b)
            .count()
}

fn are_close(a: &[Token], b: &[Token], shared: usize) -> bool {
    let go_on_alike = || {
        let [a, b]: [HashSet<&[Token]>; 2] = [a, b].map(|text| {
            text[shared..]
                .windows(RUN_TOKENS)
                .take(COMPARED_TOKENS)
                .collect()
        });
        a.intersection(&b).count() >= (a.len().min(b.len()) / 2).clamp(1, ENOUGH_RUNS)
    };
    2 * shared >= a.len().min(b.len()) || go_on_alike()
}

impl Relatives {
    fn texts(&self) -> MutexGuard<'_, VecDeque<(Scope, Arc<[Token]>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn remember(&self, scope: Scope, tokens: Vec<Token>) {
        let mut texts = self.texts();
        // The last token first, since conversations share long trunks.
        let is_superseded = |text: &[Token]| {
            tokens.get(text.len().wrapping_sub(1)) == text.last() && tokens.starts_with(text)
        };
        texts.retain(|(own, text)| *own != scope || !is_superseded(text));
        texts.push_front((scope, tokens.into()));
        let mut total = 0;
        let fitting = texts.iter().take(MOST_TEXTS).take_while(|(_, text)| {
            total += text.len();
            total <= MOST_TOKENS
        });
        let count = fitting.count();
        texts.truncate(count);
    }

    pub(super) fn of(&self, scope: Scope, prompt: &[Token]) -> Kinship {
        let texts: Vec<Arc<[Token]>> = self
            .texts()
            .iter()
            .filter(|(own, _)| *own == scope)
            .map(|(_, text)| Arc::clone(text))
            .collect();
        let mut ranked: Vec<(usize, Arc<[Token]>)> = texts
            .into_iter()
            .map(|text| (common_prefix(&text, prompt), text))
            .collect();
        let parts = |(shared, text): &(usize, Arc<[Token]>)| *shared < text.len().min(prompt.len());
        ranked.sort_by_key(|relative| (Reverse(relative.0), parts(relative)));
        let shared = ranked.first().map_or(0, |(shared, _)| *shared);
        let closest = ranked
            .into_iter()
            .take(CANDIDATES)
            .find(|(shared, text)| are_close(text, prompt, *shared));
        Kinship {
            shared,
            parting: closest.filter(parts).map(|(shared, text)| (text, shared)),
        }
    }
}
