//! How long loading a block has lately taken.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reflexd_engine::{Pool, Tier};

/// A tier that seemed slow is not used, and so not timed. After this long it gets another try.
const MEMORY: Duration = Duration::from_secs(300);

/// The time is averaged over about so many blocks.
const TIMED_BLOCKS: u32 = 64;

struct Timing {
    mean: Duration,
    blocks: u32,
    last: Instant,
}

#[derive(Default)]
pub(crate) struct Pace(BTreeMap<(Tier, Pool), Timing>);

impl Pace {
    fn recent(&self, tier: Tier, pool: Pool) -> Option<&Timing> {
        self.0
            .get(&(tier, pool))
            .filter(|timing| timing.last.elapsed() < MEMORY)
    }

    pub(crate) fn cost(&self, tier: Tier, pool: Pool) -> Duration {
        self.recent(tier, pool)
            .map_or(Duration::ZERO, |timing| timing.mean)
    }

    pub(crate) fn note(&mut self, tier: Tier, pool: Pool, time: Duration) {
        let before = self
            .recent(tier, pool)
            .map_or(0, |timing| timing.blocks.min(TIMED_BLOCKS - 1));
        let mean = (self.cost(tier, pool) * before + time) / (before + 1);
        self.0.insert(
            (tier, pool),
            Timing {
                mean,
                blocks: before + 1,
                last: Instant::now(),
            },
        );
    }
}
