//! What the cache did for a request.

use crate::store::Tier;

/// The tokens that came from each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub obstacle: Option<Obstacle>,
}

/// Why more tokens were cached than were used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No snapshot or window was kept further on.
    NotResumable,
    /// Computing them is quicker than restoring them.
    SlowTier,
    /// They were damaged, or had gone when they were read.
    Unreadable,
}

impl Reuse {
    pub fn tokens(&self) -> usize {
        self.device + self.host + self.disk
    }

    pub(crate) fn add(&mut self, tier: Tier, tokens: usize) {
        match tier {
            Tier::Host => self.host += tokens,
            Tier::Disk => self.disk += tokens,
        }
    }
}
