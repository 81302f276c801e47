//! Speculative decoding without a draft model, by n-gram lookup.
//!
//! A draft is a guess at a reply's next tokens. They are computed along with the last known token,
//! and each is accepted only if it is the very token that is then drawn. So a draft changes how
//! soon a reply comes, and never what it says.

mod cost;
mod drafter;
mod history;
mod ngram_index;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::cost::DraftCost;
pub(crate) use self::drafter::Drafter;
pub(crate) use self::history::ReplyHistory;

/// How many tokens have been drafted and accepted, for other threads to read.
#[derive(Debug, Default)]
pub struct DraftCounts {
    drafted: AtomicU64,
    accepted: AtomicU64,
}

impl DraftCounts {
    pub fn drafted(&self) -> u64 {
        self.drafted.load(Relaxed)
    }

    pub fn accepted(&self) -> u64 {
        self.accepted.load(Relaxed)
    }

    pub(crate) fn add(&self, drafted: usize, accepted: usize) {
        self.drafted.fetch_add(drafted as u64, Relaxed);
        self.accepted.fetch_add(accepted as u64, Relaxed);
    }
}

/// What all of a scheduler's sequences share.
#[derive(Default)]
pub(crate) struct Speculation {
    pub(crate) history: ReplyHistory,
    pub(crate) cost: DraftCost,
    pub(crate) counts: Arc<DraftCounts>,
}
