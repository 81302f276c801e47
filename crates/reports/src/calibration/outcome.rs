//! What one policy would do with the held-out rows.

use reflexd_cascade::Shortfall;

pub(super) struct PolicyOutcome<'a> {
    pub(super) name: &'static str,
    pub(super) is_default: bool,
    pub(super) budget: f64,
    pub(super) result: Result<Certified, Shortfall<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Certified {
    /// The highest threshold of any answer.
    pub(super) threshold: f64,
    /// The share of the kept answers that would be audited.
    pub(super) audited: f64,
    pub(super) shares: Shares,
}

/// The shares of the held-out rows that are kept local, and that are both kept and wrong.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub(super) kept: f64,
    pub(super) loss: f64,
}

impl PolicyOutcome<'_> {
    pub(super) fn certified(&self) -> Option<Certified> {
        self.result.as_ref().ok().copied()
    }
}

impl Certified {
    pub(super) fn sent_upstream(self) -> f64 {
        1.0 - self.shares.kept + self.shares.kept * self.audited
    }
}
