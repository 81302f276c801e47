//! How strongly the cache holds on to what a sequence leaves behind when it stops.
//!
//! Eviction is LRU, except that a page with a grace period counts as used until that has ended.

use std::time::Duration;

use reflexd_step::Worth;

/// The grace period of a conversation that was mostly not cached. Nine tools in ten have answered
/// by its end.
const COLD_GRACE: Duration = Duration::from_secs(120);

/// The grace period of pages that have been reused, and of a conversation that was mostly cached.
///
/// If more conversations take turns than fit, plain LRU evicts each just before it is needed. With
/// a period that is longer by about one turn, some of them stay.
pub(super) const WARM_GRACE: Duration = Duration::from_secs(135);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retention {
    /// The sequence's window or recurrent state cannot be trusted, so only its pages are kept.
    PagesOnly,
    /// Nothing is likely to resume where the sequence has stopped.
    Low,
    /// The conversation's next turn is likely to resume there.
    Normal,
    /// The sequence waits for a tool, or has been preempted.
    ResumesSoon,
}

impl Retention {
    /// What the sequence's last snapshot or window is worth, if it may be kept at all.
    pub(super) fn worth(self) -> Option<Worth> {
        match self {
            Self::PagesOnly => None,
            Self::Low => Some(Worth::Unlikely),
            Self::Normal | Self::ResumesSoon => Some(Worth::NextTurn),
        }
    }

    /// The grace period of the new pages of a sequence of `len` tokens, which found `reused_len` of
    /// them on the device.
    pub(super) fn grace_of_new_pages(self, reused_len: usize, len: usize) -> Duration {
        match self {
            Self::ResumesSoon if 2 * reused_len >= len => WARM_GRACE,
            Self::ResumesSoon => COLD_GRACE,
            Self::PagesOnly | Self::Low | Self::Normal => Duration::ZERO,
        }
    }
}
