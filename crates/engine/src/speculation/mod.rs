//! Speculative decoding without a draft model.
//!
//! A draft is a guess at a reply's next tokens. They are computed along with the last known one, and each is kept only
//! if it is the very token that is then drawn. So a draft changes how soon a reply comes, and never what it says.

mod archive;
mod drafter;
mod price;
mod suffixes;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use self::archive::Archive;
pub(crate) use self::drafter::Drafter;
pub(crate) use self::price::Price;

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
    pub(crate) archive: Archive,
    pub(crate) price: Price,
    pub(crate) counts: Arc<DraftCounts>,
}
