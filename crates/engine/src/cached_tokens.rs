//! What the cache did for a request.

use reflexd_kv_block::Tier;

/// How many of a prompt's tokens came from each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CachedTokens {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub obstacle: Option<Obstacle>,
}

/// Why more tokens were cached than were used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No snapshot or window was kept at a later position.
    NotResumable,
    /// Computing the tokens is quicker than restoring them.
    SlowTier,
    /// Their blocks were damaged, or had gone by the time that they were read.
    Unreadable,
}

impl CachedTokens {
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
