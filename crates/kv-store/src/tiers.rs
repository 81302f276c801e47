//! The scheduler's `Store`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use reflexd_compute::Porter;
use reflexd_engine::{Block, Key, Load, Pool, Resident, Slot, Store, Tier, TierUse};

use crate::disk::Disk;
use crate::loading::Loading;
use crate::lock;
use crate::saving::{self, Worker};
use crate::shelves::{Caller, Shelves};

pub struct Options {
    pub identity: Key,
    /// For the main pool, and for the side pool.
    pub porters: [Box<dyn Porter>; 2],
    /// What the side pool is for.
    pub side: Pool,
    pub host_bytes: u64,
    pub disk: Option<Disk>,
    /// How long the disk keeps what is unused, if not for ever.
    pub disk_life: Option<Duration>,
    /// Makes every load seem free.
    pub always_restores: bool,
}

pub struct Tiers {
    identity: Key,
    always_restores: bool,
    shelves: Arc<Shelves>,
    writer: Option<Worker<Block>>,
    spiller: Option<Worker<Slot>>,
}

impl Tiers {
    pub fn start(options: Options) -> io::Result<Self> {
        let Options {
            identity,
            porters,
            side,
            host_bytes,
            disk,
            disk_life,
            always_restores,
        } = options;
        let shelves = Arc::new(Shelves::new(porters, side, host_bytes, disk));
        let writer = shelves
            .disk
            .is_some()
            .then(|| saving::writer(Arc::clone(&shelves)))
            .transpose()?;
        let spiller = shelves
            .has_host_tier
            .then(|| saving::spiller(Arc::clone(&shelves)))
            .transpose()?;
        if let Some(life) = disk_life {
            saving::sweep(&shelves, life)?;
        }
        Ok(Self {
            identity,
            always_restores,
            shelves,
            writer,
            spiller,
        })
    }
}

impl Store for Tiers {
    fn identity(&self) -> Key {
        self.identity
    }

    fn look_for(&self, pages: &[Block], end: Key) {
        self.shelves
            .disk
            .as_ref()
            .inspect(|disk| disk.look_for(pages, end));
    }

    fn usage(&self) -> Vec<TierUse> {
        self.shelves.usage()
    }

    fn find(&self, block: &Block) -> Option<Tier> {
        self.shelves.find(block)
    }

    fn states_after(&self, parent: Key) -> Vec<Block> {
        self.shelves.states_after(parent)
    }

    fn cost(&self, tier: Tier, pool: Pool) -> Duration {
        if self.always_restores {
            Duration::ZERO
        } else {
            lock(&self.shelves.pace).cost(tier, pool)
        }
    }

    fn offer(&self, residents: Vec<Resident>) {
        self.shelves.residents.label(&residents);
        self.writer
            .as_ref()
            .inspect(|writer| writer.add(residents.iter().map(|resident| resident.block)));
    }

    fn anticipate(&self, slots: Vec<Slot>) {
        if let Some(spiller) = self.spiller.as_ref().filter(|_| !slots.is_empty()) {
            spiller.replace(slots);
        }
    }

    fn vacate(&self, slots: &[Slot]) {
        slots
            .iter()
            .for_each(|&slot| self.shelves.vacate(slot, Caller::Scheduler));
    }

    fn load(&self, targets: Vec<Resident>) -> Box<dyn Load> {
        Box::new(Loading::start(Arc::clone(&self.shelves), targets))
    }

    fn flush(&self) {
        self.writer.as_ref().inspect(|writer| writer.finish());
    }

    fn abandon(&self) {
        self.shelves.abandon();
    }
}
