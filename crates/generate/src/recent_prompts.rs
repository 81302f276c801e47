//! The latest prompts with their replies. The cache forgets what it has evicted, so a miss is
//! explained from these.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_step::{Scope, Token};

const MAX_ENTRIES: usize = 1024;
const MAX_TOKENS: usize = 4 << 20;

/// Only this many entries, those with the longest common prefix, are tested for being similar.
const CANDIDATES: usize = 8;

/// After two texts diverge, the n-grams of this many tokens of each are compared.
const COMPARED_TOKENS: usize = 2048;
const NGRAM_TOKENS: usize = 4;

/// Two texts go on alike if they share half of their n-grams, or this many.
const ENOUGH_NGRAMS: usize = 128;

/// The newest entry comes first.
#[derive(Default)]
pub(crate) struct RecentPrompts(Mutex<VecDeque<Entry>>);

struct Entry {
    scope: Scope,
    tokens: Arc<[Token]>,
}

/// What earlier requests had in common with a prompt.
#[derive(Default)]
pub(crate) struct PrefixMatch {
    /// The length of the longest prefix that it shares with any of them.
    pub(crate) longest: usize,
    /// The most similar one, if the prompt diverges from it.
    pub(crate) diverged: Option<Candidate>,
}

/// An earlier prompt with its reply.
pub(crate) struct Candidate {
    pub(crate) tokens: Arc<[Token]>,
    /// The length of the prefix that it shares with the new prompt.
    pub(crate) shared: usize,
}

impl Candidate {
    /// Whether neither is a prefix of the other.
    fn diverges_from(&self, prompt: &[Token]) -> bool {
        self.shared < self.tokens.len().min(prompt.len())
    }

    fn is_similar_to(&self, prompt: &[Token]) -> bool {
        if 2 * self.shared >= self.tokens.len().min(prompt.len()) {
            return true;
        }
        let earlier = ngrams(&self.tokens[self.shared..]);
        let later = ngrams(&prompt[self.shared..]);
        let needed = (earlier.len().min(later.len()) / 2).clamp(1, ENOUGH_NGRAMS);
        earlier.intersection(&later).count() >= needed
    }
}

fn ngrams(tokens: &[Token]) -> HashSet<&[Token]> {
    tokens.windows(NGRAM_TOKENS).take(COMPARED_TOKENS).collect()
}

fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    // Whole chunks compare much faster than single tokens do.
    const CHUNK: usize = 64;
    let chunks = a.chunks_exact(CHUNK).zip(b.chunks_exact(CHUNK));
    let start = CHUNK * chunks.take_while(|(a, b)| a == b).count();
    let rest = a[start..].iter().zip(&b[start..]);
    start + rest.take_while(|(a, b)| a == b).count()
}

fn is_prefix(short: &[Token], long: &[Token]) -> bool {
    // The last token is compared first, since conversations share long beginnings.
    long.get(short.len().wrapping_sub(1)) == short.last() && long.starts_with(short)
}

impl RecentPrompts {
    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an entry in place of those that it continues, and drops the oldest beyond the limits.
    pub(crate) fn remember(&self, scope: Scope, tokens: Vec<Token>) {
        let mut entries = self.entries();
        entries.retain(|entry| entry.scope != scope || !is_prefix(&entry.tokens, &tokens));
        entries.push_front(Entry {
            scope,
            tokens: tokens.into(),
        });

        entries.truncate(MAX_ENTRIES);
        let mut total: usize = entries.iter().map(|entry| entry.tokens.len()).sum();
        while total > MAX_TOKENS
            && let Some(oldest) = entries.pop_back()
        {
            total -= oldest.tokens.len();
        }
    }

    pub(crate) fn match_prefix(&self, scope: Scope, prompt: &[Token]) -> PrefixMatch {
        // The handles are copied out so that the lock is not held while tokens are compared.
        let in_scope: Vec<Arc<[Token]>> = self
            .entries()
            .iter()
            .filter(|entry| entry.scope == scope)
            .map(|entry| Arc::clone(&entry.tokens))
            .collect();
        let mut candidates = Vec::new();
        for tokens in in_scope {
            let shared = common_prefix(&tokens, prompt);
            candidates.push(Candidate { tokens, shared });
        }
        candidates.sort_by_key(|each| (Reverse(each.shared), each.diverges_from(prompt)));

        let longest = candidates.first().map_or(0, |first| first.shared);
        let closest = candidates
            .into_iter()
            .take(CANDIDATES)
            .find(|each| each.is_similar_to(prompt));
        PrefixMatch {
            longest,
            diverged: closest.filter(|closest| closest.diverges_from(prompt)),
        }
    }
}
