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

    /// A policy can meet its limit by answering almost nothing. So it counts as useful only if
    /// it gets more rows right than it may get wrong.
    pub(super) fn is_useful(&self) -> bool {
        self.certified()
            .is_some_and(|Certified { shares, .. }| shares.kept - shares.loss > self.budget)
    }
}

impl Certified {
    pub(super) fn sent_upstream(self) -> f64 {
        1.0 - self.shares.kept + self.shares.kept * self.audited
    }
}
