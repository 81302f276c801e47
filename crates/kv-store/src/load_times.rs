//! Measures how long it has lately taken to load a block from each tier.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reflexd_kv_block::{Pool, Tier};

/// A tier that seemed slow is not used, and so is not timed either. Its time is forgotten after
/// this long, which gives it another try.
const FORGET_AFTER: Duration = Duration::from_secs(300);

/// The time is averaged over about this many blocks.
const WINDOW_BLOCKS: u32 = 64;

struct Timing {
    mean: Duration,
    num_blocks: u32,
    last_updated: Instant,
}

#[derive(Default)]
pub(crate) struct LoadTimes(BTreeMap<(Tier, Pool), Timing>);

impl LoadTimes {
    fn recent(&self, tier: Tier, pool: Pool) -> Option<&Timing> {
        let timing = self.0.get(&(tier, pool))?;
        (timing.last_updated.elapsed() < FORGET_AFTER).then_some(timing)
    }

    /// The estimate is zero for a tier that has not lately been timed.
    pub(crate) fn estimate(&self, tier: Tier, pool: Pool) -> Duration {
        self.recent(tier, pool)
            .map_or(Duration::ZERO, |timing| timing.mean)
    }

    pub(crate) fn record(&mut self, tier: Tier, pool: Pool, time: Duration) {
        let mut total = time;
        let mut num_blocks = 1;
        if let Some(earlier) = self.recent(tier, pool) {
            let weight = earlier.num_blocks.min(WINDOW_BLOCKS - 1);
            total += earlier.mean * weight;
            num_blocks += weight;
        }

        let timing = Timing {
            mean: total / num_blocks,
            num_blocks,
            last_updated: Instant::now(),
        };
        self.0.insert((tier, pool), timing);
    }
}
